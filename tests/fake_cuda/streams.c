// Streams, events, operations on memory from a stream, and launches.

int cuStreamCreate(Stream **stream, unsigned flags) { IN_CONTEXT; *stream = start_stream(CURRENT, !(flags & 1)); return SUCCESS; }
int cuStreamSynchronize(Stream *stream) { LOCKED; UNSAFE_IN_CAPTURE; TRY(drain(RESOLVE(stream))); return OUTCOME; }

// Only a query that has an answer counts towards a fault, so that the count does not depend on timing.
int cuStreamQuery(Stream *stream) {
    LOCKED;
    UNSAFE_IN_CAPTURE;
    stream = RESOLVE(stream);
    TRY(check_not_captured(stream));
    return has_passed(end_of(stream)) ? OUTCOME : NOT_READY;
}

// What it holds still runs.
int cuStreamDestroy_v2(Stream *stream) {
    LOCKED;
    CHECK(stream);
    require(!stream->capture, "the stream is being captured");
    destroy(&stream->handle, "stream");
    pthread_cond_signal(&stream->has_work);
    return OUTCOME;
}

int cuEventCreate(Event **event, unsigned flags) {
    (void)flags;
    IN_CONTEXT;
    if (refuses("events")) return OUT_OF_MEMORY;
    *event = new_handle(CURRENT, sizeof **event);
    return SUCCESS;
}

// Waits that are enqueued already keep the earlier record, also when the event is destroyed.
int cuEventRecord(Event *event, Stream *stream) {
    IN_CONTEXT;
    CHECK(event);
    stream = RESOLVE(stream);
    TRY(enqueue(stream, (Op){.kind = AWAIT_POINT}));
    event->capture = stream->capture;
    event->point = end_of(stream);
    return SUCCESS;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    IN_CONTEXT;
    CHECK(event);
    stream = RESOLVE(stream);
    require(!flags, "the flags must be 0");
    TRY(check_enqueue(stream));
    require(!event->capture || event->capture == stream->capture, "a captured event orders nothing outside its graph");
    if (stream->capture) return event->capture ? SUCCESS : invalidate(stream, CAPTURE_ISOLATION);
    if (getenv("FAKE_CUDA_LOSE_WAITS")) return SUCCESS;
    return enqueue(stream, (Op){.kind = AWAIT_POINT, .point = event->point});
}

// It counts towards a fault as cuStreamQuery does.
int cuEventQuery(Event *event) {
    LOCKED;
    CHECK(event);
    TRY(check_event_not_captured(event));
    UNSAFE_IN_CAPTURE;
    return has_passed(event->point) ? OUTCOME : NOT_READY;
}

int cuEventSynchronize(Event *event) {
    LOCKED;
    CHECK(event);
    TRY(check_event_not_captured(event));
    UNSAFE_IN_CAPTURE;
    await_point(event->point);
    return OUTCOME;
}

int cuEventDestroy_v2(Event *event) { LOCKED; CHECK(event); destroy(&event->handle, "event"); return OUTCOME; }

static int enqueue_on_word(Stream *stream, Op op) {
    require(op.to % op.len == 0 && op.flags <= (op.kind == AWAIT_VALUE ? 3 : 1), "a misaligned word, or unknown flags");
    return refuses("stream-memory") ? NOT_SUPPORTED : enqueue(stream, op);
}

int cuStreamWaitValue64_v2(Stream *stream, uint64_t at, uint64_t word, unsigned flags) {
    IN_CONTEXT;
    return enqueue_on_word(RESOLVE(stream), (Op){.kind = AWAIT_VALUE, .to = at, .len = 8, .word = word, .flags = flags});
}

int cuStreamWriteValue32_v2(Stream *stream, uint64_t at, uint32_t word, unsigned flags) {
    IN_CONTEXT;
    return enqueue_on_word(RESOLVE(stream), (Op){.kind = WRITE_VALUE, .to = at, .len = 4, .word = word, .flags = flags});
}

int cuStreamWriteValue64_v2(Stream *stream, uint64_t at, uint64_t word, unsigned flags) {
    IN_CONTEXT;
    return enqueue_on_word(RESOLVE(stream), (Op){.kind = WRITE_VALUE, .to = at, .len = 8, .word = word, .flags = flags});
}

int cuLaunchKernel(Module *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared, Stream *stream, void **parameters, void **extra) {
    IN_CONTEXT;
    CHECK(kernel);
    require(blocks > 0 && blocks <= INT32_MAX && threads > 0 && threads <= 1024, "a bad grid or block");
    require(grid_y * grid_z * block_y * block_z == 1 && !shared && !extra, "a launch of a kind that we never make");
    Op op = {.kind = strcmp(kernel->kernel, "expand_rows") ? READ_SLOTS : EXPAND, .blocks = blocks, .threads = threads, .module = kernel};
    if (op.kind == EXPAND) op.expand = *(ExpandArguments *)parameters[0]; else op.read = *(ReadArguments *)parameters[0];
    return enqueue(RESOLVE(stream), op);
}
