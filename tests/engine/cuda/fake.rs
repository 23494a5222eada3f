//! The fake driver refuses what the real one does. Other tests rely on that to notice a fault.

use super::application::{Application, make, status_of};
use super::rerun_with_fake;

const GLOBAL_MODE: usize = 0;
const BLOCKING: usize = 0;

#[test]
fn a_call_that_a_capture_forbids_fails_and_invalidates_it() {
    if rerun_with_fake(&[]) {
        return;
    }
    let app = Application::new();
    let stream = make("cuStreamCreate", BLOCKING);
    let event = make("cuEventCreate", 0);
    let memory = app.region(0).address();
    let mut output = 0usize;
    let output = (&raw mut output).expose_provenance();
    let forbidden: [(&str, [usize; 4], u32); 6] = [
        ("cuMemAlloc_v2", [output, 8, 0, 0], 900),
        ("cuStreamSynchronize", [stream, 0, 0, 0], 900),
        ("cuCtxSynchronize", [0; 4], 900),
        ("cuStreamWaitEvent", [stream, make("cuEventCreate", 0), 0, 0], 905),
        ("cuMemsetD8Async", [memory, 0, 8, 0], 906),
        ("cuEventQuery", [event, 0, 0, 0], 907),
    ];
    for (name, arguments, status) in forbidden {
        assert_eq!(status_of("cuStreamBeginCapture_v2", [stream, GLOBAL_MODE]), 0);
        assert_eq!(status_of("cuEventRecord", [event, stream]), 0);
        assert_eq!(status_of(name, arguments), status, "{name}");
        assert_eq!(status_of("cuMemsetD8Async", [memory, 0, 8, stream]), 901, "{name}");
        assert_eq!(status_of("cuStreamEndCapture", [stream, output]), 901, "{name}");
    }
    assert_eq!(status_of("cuStreamEndCapture", [stream, output]), 401);
}
