// The one device, its contexts, and modules.

int cuGetErrorName(int status, const char **name) {
    *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : status == NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED"
          : status == INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : "CUDA_ERROR_UNKNOWN";
    return SUCCESS;
}

int cuInit(unsigned flags) { LOCKED; require(!flags, "the flags must be 0"); is_initialised = 1; return OUTCOME; }
int cuDriverGetVersion(int *version) { *version = 12000; return SUCCESS; }
int cuDeviceGetCount(int *count) { CALL; *count = 1; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { CALL; *device = ordinal; return ordinal ? INVALID_VALUE : SUCCESS; }
int cuDeviceGetName(char *text, int len, int device) { CALL; snprintf(text, len, "Fake GPU %d", device); return SUCCESS; }
int cuDeviceGetPCIBusId(char *text, int len, int device) { CALL; snprintf(text, len, "0000:FE:%02X.0", device); return SUCCESS; }
int cuDeviceGetAttribute(int *answer, int attribute, int device) { (void)attribute, (void)device; CALL; *answer = 0; return SUCCESS; }

static void push_context(Context *context) {
    require(context && context->references > 0, "the context is null or destroyed");
    require(context_depth < 64, "contexts are pushed and never popped");
    context_stack[context_depth++] = context;
}

static void release_context(Context *context) {
    require(context->references > 0, "the context is released twice");
    if (context->references == 1) await_context(context);
    live_objects--;
    if (--context->references == 0) {
        require(!context->objects, "something outlives its context");
        if (context->default_stream) {
            context->default_stream->handle.alive = 0;
            pthread_cond_signal(&context->default_stream->has_work);
            context->default_stream = NULL;
        }
    }
    log_destroyed("context");
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    (void)device;
    CALL;
    primary.references++, live_objects++;
    *context = &primary;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) { (void)device; LOCKED; release_context(&primary); return OUTCOME; }

int cuCtxCreate_v2(Context **context, unsigned flags, int device) {
    (void)flags, (void)device;
    CALL;
    *context = calloc(1, sizeof **context);
    (*context)->references = 1, live_objects++;
    push_context(*context);
    return SUCCESS;
}

int cuCtxDestroy_v2(Context *context) {
    LOCKED;
    require(context != &primary, "the primary context is destroyed");
    release_context(context);
    if (context_depth && context_stack[context_depth - 1] == context) context_depth--;
    return OUTCOME;
}

int cuCtxPushCurrent_v2(Context *context) { LOCKED; push_context(context); return SUCCESS; }
int cuCtxGetCurrent(Context **context) { *context = context_depth ? context_stack[context_depth - 1] : NULL; return SUCCESS; }

int cuCtxPopCurrent_v2(Context **context) {
    require(context_depth > 0, "there is no context to pop");
    if (context) *context = context_stack[context_depth - 1];
    context_depth--;
    return SUCCESS;
}

int cuCtxSetCurrent(Context *context) {
    LOCKED;
    if (context_depth) context_depth--;
    if (context) push_context(context);
    return SUCCESS;
}

int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = 0; return SUCCESS; }

// An injected fault comes before the wait, because the real call refuses so during a capture.
int cuCtxSynchronize(void) {
    IN_CONTEXT;
    SPARE_CAPTURES;
    for (Stream *stream = streams; stream; stream = stream->next)
        require(!stream->capture || stream->handle.context != CURRENT, "this call spoils a capture, in any mode");
    await_context(CURRENT);
    return SUCCESS;
}

int cuModuleLoadData(Module **module, const char *ptx) {
    IN_CONTEXT;
    SPARE_CAPTURES;
    const char *kernel = strstr(ptx, ".entry expand_rows") ? "expand_rows" : strstr(ptx, ".entry read_slots") ? "read_slots" : NULL;
    require(kernel, "the PTX has no kernel that is known here");
    *module = new_handle(CURRENT, sizeof **module);
    (*module)->kernel = kernel;
    return SUCCESS;
}

int cuModuleGetFunction(Module **kernel, Module *module, const char *name) {
    IN_CONTEXT;
    CHECK(module);
    require(!strcmp(name, module->kernel), "an unknown kernel is asked for");
    *kernel = module;
    return SUCCESS;
}

int cuModuleUnload(Module *module) {
    LOCKED;
    CHECK(module);
    SPARE_CAPTURES;
    await_context(CURRENT);
    destroy(&module->handle, "module");
    return OUTCOME;
}
