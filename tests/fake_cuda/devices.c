// The devices, and what they say about themselves.

#define DEVICE_BYTES (4ull << 30)
enum { ATTRIBUTE_INTEGRATED = 18, ATTRIBUTE_COMPUTE_MODE = 20, ATTRIBUTE_PAGEABLE_ACCESS = 88, ATTRIBUTE_HOST_PAGE_TABLES = 100 };
enum { COMPUTE_MODE_DEFAULT = 0, COMPUTE_MODE_EXCLUSIVE_PROCESS = 3 };

static int device_count(void) {
    const char *wanted = getenv("FAKE_CUDA_DEVICES");
    int count = wanted ? atoi(wanted) : 1;
    require(count >= 1 && count <= MAX_DEVICES, "FAKE_CUDA_DEVICES is out of range");
    return count;
}

#define ON_DEVICE(device) CALL; if (device < 0 || device >= device_count()) return INVALID_DEVICE

static int is_integrated(void) { return is_set("FAKE_CUDA_INTEGRATED"); }
static int is_exclusive(void) { return is_set("FAKE_CUDA_EXCLUSIVE"); }

int cuInit(unsigned flags) {
    if (is_forked()) return NOT_INITIALIZED;
    LOCKED;
    require(!flags, "the flags must be 0");
    process = getpid();
    return OUTCOME;
}

int cuDriverGetVersion(int *version) { *version = 12000; return SUCCESS; }
int cuDeviceGetCount(int *count) { CALL; *count = device_count(); return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { ON_DEVICE(ordinal); *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char *text, int len, int device) { ON_DEVICE(device); snprintf(text, len, "Fake GPU %d", device); return SUCCESS; }
int cuDeviceGetPCIBusId(char *text, int len, int device) { ON_DEVICE(device); snprintf(text, len, "0000:FE:%02X.0", device); return SUCCESS; }

int cuDeviceGetAttribute(int *answer, int attribute, int device) {
    ON_DEVICE(device);
    switch (attribute) {
    case ATTRIBUTE_INTEGRATED: *answer = is_integrated(); break;
    case ATTRIBUTE_COMPUTE_MODE: *answer = is_exclusive() ? COMPUTE_MODE_EXCLUSIVE_PROCESS : COMPUTE_MODE_DEFAULT; break;
    case ATTRIBUTE_PAGEABLE_ACCESS:
    case ATTRIBUTE_HOST_PAGE_TABLES: *answer = is_integrated() || is_set("FAKE_CUDA_HOST_PAGE_TABLES"); break;
    default: require(0, "an attribute is asked for that is not known here");
    }
    return SUCCESS;
}

static size_t free_bytes(int device) {
    size_t left = DEVICE_BYTES;
    for (Range *range = ranges; range; range = range->next)
        if (range->on_device && range->context->device == device) left -= range->len;
    return left;
}

// `format` reads one line of /proc/meminfo.
static size_t host_bytes(const char *format) {
    FILE *meminfo = fopen("/proc/meminfo", "r");
    require(meminfo, "/proc/meminfo cannot be read");
    size_t kibibytes = 0;
    char line[256];
    while (fgets(line, sizeof line, meminfo)) sscanf(line, format, &kibibytes);
    fclose(meminfo);
    return kibibytes << 10;
}

// An integrated GPU reports the host's MemFree. That leaves out the page cache, which an allocation could take.
static size_t host_free_bytes(void) {
    static size_t beside_full_cache = 1 << 20;
    if (!is_set("FAKE_CUDA_FULL_PAGE_CACHE")) return host_bytes("MemFree: %zu");
    if (beside_full_cache) beside_full_cache -= 4096;
    return beside_full_cache;
}

int cuMemGetInfo_v2(size_t *left, size_t *total) {
    IN_CONTEXT;
    *left = is_integrated() ? host_free_bytes() : free_bytes(CURRENT->device);
    *total = is_integrated() ? host_bytes("MemTotal: %zu") : DEVICE_BYTES;
    return SUCCESS;
}
