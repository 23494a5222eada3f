// Whether a download is whole, against what sha256sum says.

#include <unistd.h>

#include "check.h"

static void note_progress(void *left, uint64_t done, uint64_t total) { *(uint64_t *)left = total - done; }
static void cancel_at_once(void *token, uint64_t done, uint64_t total) {
    CHECK(done <= total);
    OK(understage_cancel(token));
}

// Checks copy.gguf, and returns the report, which `file` points into.
static understage_download_report *verify(const understage_verify_options *options, uint64_t is_whole,
                                          understage_file_info *file) {
    understage_download_report *report;
    SIZED(understage_download_info, info);
    OK(understage_verify_download("copy.gguf", options, &report));
    OK(understage_download_report_describe(report, &info));
    CHECK(info.is_whole == is_whole && info.file_count == 1);
    FAILS(ARGUMENT, "no file 1", understage_download_report_file(report, 1, file));
    OK(understage_download_report_file(report, 0, file));
    CHECK(!strcmp(file->path, "copy.gguf") && (file->problem_count == 0) == is_whole);
    return report;
}

void test_download(void) {
    char digest[65];
    CHECK(!system("cat " MODEL " >copy.gguf && sha256sum copy.gguf >digests"));
    FILE *digests = fopen("digests", "r");
    CHECK(fscanf(digests, "%64s", digest) == 1);
    fclose(digests);

    SIZED(understage_file_info, file);
    understage_download_report *report = verify(NULL, 1, &file);
    CHECK(!strcmp(file.verdict, "no_record") && !strcmp(file.sha256, digest));
    CHECK(!file.recorded_sha256 && !file.recorded_in);
    understage_download_report_free(report);

    uint64_t left = 1;
    SIZED(understage_verify_options, options, .sha256sums = "digests", .progress = note_progress,
          .progress_data = &left);
    report = verify(&options, 1, &file);
    CHECK(!strcmp(file.verdict, "match") && !strcmp(file.recorded_in, "digests") && left == 0);
    understage_download_report_free(report);

    CHECK(!truncate("copy.gguf", (off_t)file.bytes / 5) && !truncate("copy.gguf", (off_t)file.bytes));
    report = verify(&options, 0, &file);
    CHECK(!strcmp(file.verdict, "mismatch") && !strcmp(file.recorded_sha256, digest));
    CHECK(file.hole_bytes > file.bytes / 2 && strstr(file.problems[1], "looks partly downloaded"));
    understage_download_report_free(report);

    understage_cancel_token *token;
    OK(understage_cancel_token_new(&token));
    options.cancel = options.progress_data = token;
    options.progress = cancel_at_once;
    FAILS(CANCELLED, "cancelled", understage_verify_download("copy.gguf", &options, &report));
    CHECK(!report);
    understage_cancel_token_free(token);
    FAILS(IO, "absent.gguf", understage_verify_download("absent.gguf", NULL, &report));
    FAILS(ARGUMENT, "path is NULL", understage_verify_download(NULL, NULL, &report));
}
