# For tools/test and .ci/run: runs shell functions beside each other, and shows their output in turn.

job_logs=${CARGO_TARGET_DIR:-target}/logs
declare -A job_ids=()

# step COMMAND...: runs it, and says how long it took.
step() {
    local started=$SECONDS
    "$@"
    echo "Took $((SECONDS - started)) s: $*"
}

# start_job FUNCTION [ARGUMENT...]
start_job() {
    mkdir -p "$job_logs"
    # A process group of its own, so that all of it can be stopped.
    set -m
    "$@" </dev/null &>"$job_logs/$1" &
    set +m
    job_ids[$1]=$!
}

# The same, for work that should take only the time that the rest leaves.
start_idle_job() {
    start_job "$@"
    renice --priority 10 --pgrp "${job_ids[$1]}" >/dev/null || true
}

# Waits for every job, and fails if any did.
finish_jobs() {
    local name failed=()
    for name in "${!job_ids[@]}"; do
        wait "${job_ids[$name]}" || failed+=("$name")
        unset "job_ids[$name]"
        cat "$job_logs/$name"
    done
    ((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}" >&2 && return 1; }
}

stop_jobs() {
    local id
    for id in "${job_ids[@]}"; do kill -- "-$id" 2>/dev/null || true; done
}
trap stop_jobs EXIT
