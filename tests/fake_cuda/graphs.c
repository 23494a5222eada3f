// Stream capture, and graphs that are one chain of operations.

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int wanted = *mode;
    require(wanted >= MODE_GLOBAL && wanted <= MODE_RELAXED, "an unknown mode");
    *mode = thread_capture_mode;
    thread_capture_mode = wanted;
    return SUCCESS;
}

int cuStreamIsCapturing(Stream *stream, int *status) { IN_CONTEXT; *status = RESOLVE(stream)->capture != NULL; return SUCCESS; }

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    IN_CONTEXT;
    require((uintptr_t)stream > 2, "the default stream cannot be captured");
    CHECK(stream);
    require(!stream->capture, "the stream is being captured already");
    stream->capture = new_handle(CURRENT, sizeof(Graph));
    stream->capture_mode = mode, stream->capturer = pthread_self();
    return SUCCESS;
}

static void destroy_graph(Graph *graph) {
    for (Op *op = graph->ops.head, *next; op; op = next) next = op->next, free(op);
    destroy(&graph->handle, "graph");
}

// The capture ends also if this fails.
int cuStreamEndCapture(Stream *stream, Graph **graph) {
    LOCKED;
    CHECK(stream);
    require(stream->capture, "the stream is not being captured");
    require(stream->capture_mode == MODE_RELAXED || pthread_equal(stream->capturer, pthread_self()), "another thread began it");
    int status = OUTCOME;
    if (status) destroy_graph(stream->capture);
    *graph = status ? NULL : stream->capture;
    stream->capture = NULL;
    return status;
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long flags) {
    (void)flags;
    IN_CONTEXT;
    CHECK(graph);
    *executable = new_handle(CURRENT, sizeof *graph);
    for (Op *op = graph->ops.head; op; op = op->next) append(&(*executable)->ops, *op);
    return SUCCESS;
}

int cuGraphLaunch(Graph *executable, Stream *stream) {
    IN_CONTEXT;
    CHECK(executable);
    stream = RESOLVE(stream);
    require(!stream->capture, "a graph is launched inside a capture");
    for (Op *op = executable->ops.head; op; op = op->next) enqueue(stream, *op);
    if (getenv("FAKE_CUDA_SLOW_LAUNCH")) drain(stream);
    return SUCCESS;
}

// Launches that are under way still run.
int cuGraphExecDestroy(Graph *executable) { LOCKED; CHECK(executable); destroy_graph(executable); return OUTCOME; }
int cuGraphDestroy(Graph *graph) { LOCKED; CHECK(graph); destroy_graph(graph); return OUTCOME; }
