// Contexts and modules.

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
        live_contexts[context->device]--;
        if (context->default_stream) {
            context->default_stream->handle.alive = 0;
            pthread_cond_signal(&context->default_stream->has_work);
            context->default_stream = NULL;
        }
    }
    log_destroyed("context");
}

static int has_room_for_context(int device) { return !is_exclusive() || !live_contexts[device]; }

static Context *retain_context(Context *context, int device) {
    context->device = device;
    if (context->references++ == 0) live_contexts[device]++;
    live_objects++;
    return context;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    ON_DEVICE(device);
    if (!primaries[device].references && !has_room_for_context(device)) return DEVICE_UNAVAILABLE;
    *context = retain_context(&primaries[device], device);
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) { LOCKED; release_context(&primaries[device]); return OUTCOME; }

int cuCtxCreate_v2(Context **context, unsigned flags, int device) {
    (void)flags;
    ON_DEVICE(device);
    if (!has_room_for_context(device)) return DEVICE_UNAVAILABLE;
    *context = retain_context(calloc(1, sizeof **context), device);
    push_context(*context);
    return SUCCESS;
}

int cuCtxDestroy_v2(Context *context) {
    LOCKED;
    require(context != &primaries[context->device], "the primary context is destroyed");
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

int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = CURRENT->device; return SUCCESS; }

// An injected fault comes before the wait, because the real call refuses so during a capture.
int cuCtxSynchronize(void) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    TRY(check_context_wait(CURRENT));
    await_context(CURRENT);
    return SUCCESS;
}

int cuModuleLoadData(Module **module, const char *ptx) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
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
    UNSAFE_IN_CAPTURE;
    await_context(CURRENT);
    destroy(&module->handle, "module");
    return OUTCOME;
}
