"""What exceptions carry."""

import errno
import pickle
import re

import pytest

import bundled
import understage


def assert_survives_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.args) == (type(error), str(error), error.args)
    assert (copy.errno, copy.filename) == (error.errno, error.filename)


def test_a_missing_file(tmp_path):
    path = tmp_path / "absent.gguf"
    with pytest.raises(understage.ReadError) as raised:
        understage.open(path)
    error = raised.value
    assert (error.errno, error.filename) == (errno.ENOENT, str(path))
    assert error.args == (str(error),)
    assert "absent.gguf" in str(error)
    assert_survives_pickling(error)


def test_a_damaged_file(tmp_path):
    path = tmp_path / "junk.gguf"
    path.write_bytes(bytes(100))
    with pytest.raises(understage.CheckpointError, match=r"junk\.gguf") as raised:
        understage.open(path)
    assert (raised.value.errno, raised.value.filename) == (None, str(path))
    assert_survives_pickling(raised.value)


def test_a_wrong_request(qwen_folder):
    with pytest.raises(understage.RequestError) as raised:
        understage.open(qwen_folder).gather([10**6])
    assert (raised.value.errno, raised.value.filename) == (None, None)
    assert_survives_pickling(raised.value)


def test_a_read_error_takes_the_arguments_of_an_os_error():
    error = understage.ReadError(errno.EIO, "why", "where")
    assert (error.errno, error.strerror, error.filename) == (errno.EIO, "why", "where")
    assert_survives_pickling(error)


def test_each_kind_of_the_core_has_a_class_of_its_own():
    """The compiler cannot tell, because the core's enum is open to additions."""
    core = (bundled.ROOT / "src/error.rs").read_text()
    body = re.search(r"pub enum ErrorKind \{(.*?)\n\}", core, re.DOTALL)[1]
    binding = (bundled.ROOT / "bindings/python/src/error.rs").read_text()
    classes = dict(re.findall(r"ErrorKind::(\w+) => (\w+)::new_err", binding))
    assert classes.keys() == set(re.findall(r"^    (\w+),$", body, re.MULTILINE)) != set()
    assert len(set(classes.values())) == len(classes)
    assert set(classes.values()) <= set(understage.__all__) - {"Error"}
