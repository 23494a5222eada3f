// Stream capture, and graphs that are one chain of operations.

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int wanted = *mode;
    require(wanted >= MODE_GLOBAL && wanted <= MODE_RELAXED, "an unknown mode");
    *mode = thread_capture_mode;
    thread_capture_mode = wanted;
    return SUCCESS;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    enum { NONE, ACTIVE, INVALIDATED };
    IN_CONTEXT;
    stream = RESOLVE(stream);
    if (captured_partner(stream)) return CAPTURE_IMPLICIT;
    *status = stream->is_invalidated ? INVALIDATED : stream->capture ? ACTIVE : NONE;
    return SUCCESS;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    IN_CONTEXT;
    if ((uintptr_t)stream <= 2) return CAPTURE_UNSUPPORTED;
    CHECK(stream);
    if (stream->capture) return ILLEGAL_STATE;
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
    *graph = NULL;
    if (!stream->capture) return ILLEGAL_STATE;
    int is_wrong_thread = stream->capture_mode != MODE_RELAXED && !pthread_equal(stream->capturer, pthread_self());
    int status = is_wrong_thread ? CAPTURE_WRONG_THREAD : stream->is_invalidated ? CAPTURE_INVALIDATED : OUTCOME;
    if (status) destroy_graph(stream->capture);
    *graph = status ? NULL : stream->capture;
    stream->capture = NULL, stream->is_invalidated = 0;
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
    TRY(check_not_captured(stream));
    if (are_graphs_paused) enqueue(stream, (Op){.kind = START_GRAPH});
    for (Op *op = executable->ops.head; op; op = op->next) enqueue(stream, *op);
    if (getenv("FAKE_CUDA_SLOW_LAUNCH")) drain(stream);
    return SUCCESS;
}

// Launches that are under way still run.
int cuGraphExecDestroy(Graph *executable) { LOCKED; CHECK(executable); destroy_graph(executable); return OUTCOME; }
int cuGraphDestroy(Graph *graph) { LOCKED; CHECK(graph); destroy_graph(graph); return OUTCOME; }
