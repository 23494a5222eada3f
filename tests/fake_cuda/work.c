// What streams do: the threads that run operations, and the bounds that those must keep.

static Range *find_range(const char *start, size_t len, int on_device) {
    for (Range *range = ranges; range; range = range->next)
        if (range->on_device == on_device && start >= range->start && start + len <= range->start + range->len)
            return range;
    return NULL;
}

static int is_pageable(const void *start, size_t len) {
    if (find_range(start, len, 0)) return 0;
    require(!len || !find_range(start, 1, 0), "a copy runs over the end of page-locked memory");
    return 1;
}

// The pointer for a device address, whose memory is in use until `unbind`.
static void *on_device(uint64_t address, size_t len, Range **range) {
    int is_mapped = (address & MAPPED_TAG) != 0;
    char *start = (char *)(address ^ (is_mapped ? MAPPED_TAG : DEVICE_TAG));
    *range = find_range(start, len, !is_mapped);
    require(*range, "a device access is out of bounds, or to memory that is gone");
    (*range)->uses++;
    return start;
}

static uint64_t either_side(uint64_t address, size_t len, Range **range) {
    if (address & (DEVICE_TAG | MAPPED_TAG)) return (uint64_t)on_device(address, len, range);
    if ((*range = find_range((char *)address, len, 0))) (*range)->uses++;
    return address;
}

static void bind_expand(Op *op) {
    ExpandArguments *a = &op->expand;
    require((uint64_t)a->index % 4 == 0 && ((uint64_t)a->out | a->stride) % a->value_bytes == 0, "a misaligned access");
    size_t out_len = (op->blocks / a->heads - 1) * a->stride + (size_t)a->heads * a->width * a->value_bytes;
    size_t values_len = a->codec == CODEC_FP8_BLOCKS ? 131072 : a->codec == CODEC_FP8 ? 512 : 0;
    a->staged = on_device((uint64_t)a->staged, 1, &op->ranges[0]);
    a->index = on_device((uint64_t)a->index, 4 * (size_t)op->blocks, &op->ranges[1]);
    a->values = on_device((uint64_t)a->values, values_len, &op->ranges[2]);
    a->out = on_device((uint64_t)a->out, out_len, &op->ranges[3]);
    if (a->tally) a->tally = on_device((uint64_t)a->tally, sizeof(Tally), &op->ranges[4]);
    if (a->flag) a->flag = on_device((uint64_t)a->flag, sizeof *a->flag, &op->ranges[5]);
}

static void bind(Op *op, const Context *context) {
    require(!op->module || op->module->handle.alive, "a kernel's module is unloaded");
    if (op->kind == EXPAND) bind_expand(op);
    if (op->kind == READ_SLOTS && op->read.plane_bytes) {
        ReadArguments *a = &op->read;
        a->array = on_device((uint64_t)a->array, 1, &op->ranges[0]);
        a->slots = on_device((uint64_t)a->slots, 4 * (size_t)op->blocks, &op->ranges[1]);
        a->out = on_device((uint64_t)a->out, op->blocks * a->plane_bytes, &op->ranges[2]);
    }
    if (op->kind == COPY) {
        op->to = either_side(op->to, op->len, &op->ranges[0]);
        op->from = either_side(op->from, op->len, &op->ranges[1]);
    }
    if (op->kind == FILL || op->kind == AWAIT_VALUE || op->kind == WRITE_VALUE)
        op->to = (uint64_t)on_device(op->to, op->len, &op->ranges[0]);
    // Without peer access, only a copy reaches the device memory of another context.
    for (size_t i = 0; op->kind != COPY && i < sizeof op->ranges / sizeof *op->ranges; i++) {
        const Range *range = op->ranges[i];
        require(!range || !range->on_device || range->context == context, "device memory of another context is used");
    }
}

static void unbind(Op *op) {
    for (size_t i = 0; i < sizeof op->ranges / sizeof *op->ranges; i++)
        if (op->ranges[i]) op->ranges[i]->uses--;
}

static void check_block(const Op *op) {
    const unsigned char *end = op->ranges[0] ? (unsigned char *)op->ranges[0]->start + op->ranges[0]->len : NULL;
    if (op->kind == READ_SLOTS) {
        const ReadArguments *a = &op->read;
        require(!end || a->array + ((unsigned)a->slots[blockIdx.x] + 1ull) * a->plane_bytes <= end, "a slot is out of bounds");
        return;
    }
    const ExpandArguments *a = &op->expand;
    unsigned source = source_of_block(a);
    require(source >= FAILED_ROW || a->staged + (source + 1ull) * a->row_bytes <= end, "a row is out of bounds");
}

static void run(const Op *op) {
    if (op->kind == COPY) memcpy((void *)op->to, (void *)op->from, op->len);
    if (op->kind == FILL) memset((void *)op->to, op->word, op->len);
    if (op->kind == WRITE_VALUE && op->len == 4) __atomic_store_n((uint32_t *)op->to, op->word, __ATOMIC_SEQ_CST);
    if (op->kind == WRITE_VALUE && op->len == 8) __atomic_store_n((uint64_t *)op->to, op->word, __ATOMIC_SEQ_CST);
    gridDim.x = op->blocks, blockDim.x = op->threads;
    for (blockIdx.x = 0; blockIdx.x < op->blocks; blockIdx.x++) {
        check_block(op);
        for (threadIdx.x = 0; threadIdx.x < op->threads; threadIdx.x++)
            if (op->kind == EXPAND) expand_rows(op->expand); else read_slots(op->read);
    }
}

static int has_passed(Point point) { return !point.stream || point.stream->done >= point.count; }
static Point end_of(Stream *stream) { return (Point){stream, stream->enqueued}; }

static void await_point(Point point) {
    while (!has_passed(point)) pthread_cond_wait(&progressed, &lock);
}

static int is_any_held(const Context *context) {
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->is_held && stream->handle.context == context) return 1;
    return 0;
}

// Waits for what the context's streams hold now.
static void await_context(const Context *context) {
    size_t count = 0;
    for (Stream *stream = streams; stream; stream = stream->next) count++;
    Point ends[count + 1];
    count = 0;
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->handle.context == context) ends[count++] = end_of(stream);
    while (count) await_point(ends[--count]);
}

static int is_satisfied(const Op *op) {
    uint64_t found = __atomic_load_n((uint64_t *)op->to, __ATOMIC_SEQ_CST);
    switch (op->flags) {
    case 0: return (int64_t)(found - op->word) >= 0;
    case 1: return found == op->word;
    case 2: return (found & op->word) != 0;
    default: return ~(found | op->word) != 0;
    }
}

static void await_value(Stream *stream, const Op *op) {
    stream->is_held = 1;
    pthread_mutex_unlock(&lock);
    for (time_t start = time(NULL); !is_satisfied(op); usleep(30))
        require(time(NULL) - start < 60, "a stream hangs in a wait for a value");
    pthread_mutex_lock(&lock);
    stream->is_held = 0;
}

// The self-test's "streams" check, and no other, stalls a stream for this long. A gather that fails to wait
// for the stream then overtakes it.
#define OVERTAKING_STALL_NS 30000000

// On a slow machine the stall would be over first. So where waits are lost, it lasts until a gather has run.
static int waits_to_be_overtaken(const Op *op) {
    return op->kind == READ_SLOTS && op->read.nanoseconds == OVERTAKING_STALL_NS &&
           op->gathers_before == gathers_run && getenv("FAKE_CUDA_LOSE_WAITS");
}

static void *serve(void *argument) {
    Stream *stream = argument;
    LOCKED;
    for (;;) {
        while (!stream->queue.head && stream->handle.alive) pthread_cond_wait(&stream->has_work, &lock);
        Op *op = stream->queue.head;
        if (!op) break;
        if (op->kind == AWAIT_POINT) await_point(op->point);
        if (op->kind == AWAIT_VALUE) await_value(stream, op);
        while (op->kind == COPY && is_any_held(stream->handle.context)) pthread_cond_wait(&progressed, &lock);
        while (op->kind == START_GRAPH && are_graphs_paused) pthread_cond_wait(&progressed, &lock);
        while (waits_to_be_overtaken(op)) pthread_cond_wait(&progressed, &lock);
        pthread_mutex_unlock(&lock);
        if (rand_r(&stream->seed) % 4 == 0) usleep(rand_r(&stream->seed) % 400);
        run(op);
        pthread_mutex_lock(&lock);
        unbind(op);
        gathers_run += op->kind == EXPAND;
        stream->queue.head = op->next;
        stream->done++;
        free(op->snapshot);
        free(op);
        pthread_cond_broadcast(&progressed);
    }
    Stream **link = &streams;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    return NULL;
}

static Stream *start_stream(Context *context, int is_blocking) {
    static unsigned made;
    Stream *stream = new_handle(context, sizeof *stream);
    stream->seed = ++made, stream->is_blocking = is_blocking, stream->next = streams;
    streams = stream;
    pthread_cond_init(&stream->has_work, NULL);
    pthread_t thread;
    require(!pthread_create(&thread, NULL, serve, stream), "no thread can be had");
    pthread_detach(thread);
    return stream;
}

// Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD all stand for the context's default stream.
static Stream *resolve_in(const char *call, Stream *stream) {
    Context *context = current_in(call);
    if ((uintptr_t)stream > 2) {
        check_handle_in(call, &stream->handle);
        return stream;
    }
    if (!context->default_stream) {
        context->default_stream = start_stream(context, 0);
        count_objects(context, -1);
    }
    return context->default_stream;
}
#define RESOLVE(stream) resolve_in(__func__, stream)

static Op *append(Ops *ops, Op op) {
    Op *last = malloc(sizeof op);
    *last = op, last->next = NULL;
    if (ops->head) ops->tail->next = last; else ops->head = last;
    return ops->tail = last;
}

static void push(Stream *stream, Op op) {
    op.gathers_before = gathers_run;
    bind(append(&stream->queue, op), stream->handle.context);
    stream->enqueued++;
    pthread_cond_signal(&stream->has_work);
}

static void follow(Stream *stream, Point point) {
    if (!has_passed(point)) push(stream, (Op){.kind = AWAIT_POINT, .point = point});
}

// Orders what comes next on a stream after the streams with which it takes turns.
static void take_turn(Stream *stream) {
    Stream *default_stream = stream->handle.context->default_stream;
    if (stream->is_blocking && default_stream) follow(stream, end_of(default_stream));
    for (Stream *other = streams; other && stream == default_stream; other = other->next) {
        if (!other->is_blocking || other->handle.context != stream->handle.context) continue;
        follow(stream, end_of(other));
    }
}

static int enqueue(Stream *stream, Op op) {
    TRY(check_enqueue(stream));
    if (stream->capture) {
        int is_lost = op.kind == AWAIT_VALUE && (loses_captured_waits || is_set("FAKE_CUDA_LOSE_CAPTURED_WAITS"));
        if (!is_lost) append(&stream->capture->ops, op);
        bind(&op, stream->handle.context);
        unbind(&op);
    } else {
        take_turn(stream);
        push(stream, op);
    }
    return SUCCESS;
}

static int drain(Stream *stream) {
    TRY(check_not_captured(stream));
    take_turn(stream);
    await_point(end_of(stream));
    return SUCCESS;
}
