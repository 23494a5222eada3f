// What the real driver refuses during a capture. A refused call does nothing, and invalidates the capture.

static int invalidate(Stream *stream, int status) {
    stream->is_invalidated = 1;
    return status;
}

// Whether the capture modes, of this thread and of the stream, forbid calls that are potentially unsafe.
static int forbids_unsafe_calls(const Stream *stream) {
    if (!stream->capture || thread_capture_mode == MODE_RELAXED) return 0;
    if (pthread_equal(stream->capturer, pthread_self())) return stream->capture_mode != MODE_RELAXED;
    return stream->capture_mode == MODE_GLOBAL && thread_capture_mode == MODE_GLOBAL;
}

static int check_unsafe_call(void) {
    int status = SUCCESS;
    for (Stream *stream = streams; stream; stream = stream->next)
        if (forbids_unsafe_calls(stream)) status = invalidate(stream, CAPTURE_UNSUPPORTED);
    return status;
}
#define UNSAFE_IN_CAPTURE TRY(check_unsafe_call())

// A wait for a whole context is refused in every mode.
static int check_context_wait(const Context *context) {
    int status = SUCCESS;
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->capture && stream->handle.context == context) status = invalidate(stream, CAPTURE_UNSUPPORTED);
    return status;
}

// If `stream` is the default one: a stream that takes turns with it and is being captured.
static Stream *captured_partner(const Stream *stream) {
    if (stream != stream->handle.context->default_stream) return NULL;
    for (Stream *other = streams; other; other = other->next)
        if (other->capture && other->is_blocking && other->handle.context == stream->handle.context) return other;
    return NULL;
}

// For work that a capture can take.
static int check_enqueue(Stream *stream) {
    Stream *partner = captured_partner(stream);
    if (partner) return invalidate(partner, CAPTURE_IMPLICIT);
    return stream->is_invalidated ? CAPTURE_INVALIDATED : SUCCESS;
}

// For a call that needs the stream to be running, such as a wait for it.
static int check_not_captured(Stream *stream) {
    TRY(check_enqueue(stream));
    return stream->capture ? invalidate(stream, CAPTURE_UNSUPPORTED) : SUCCESS;
}

// An event that was last recorded in a capture stands for no work, and so cannot be asked about or waited for.
static int check_event_not_captured(const Event *event) {
    if (!event->capture) return SUCCESS;
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->capture == event->capture) invalidate(stream, CAPTURED_EVENT);
    return CAPTURED_EVENT;
}
