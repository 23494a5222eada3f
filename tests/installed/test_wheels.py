"""The wheels would install on other people's machines, and the x86-64 one works with no Rust."""

import io
import re
import shlex
import subprocess
import sys
import zipfile

import pytest
from elftools.elf.elffile import ELFFile

PROGRAMS = {"_native.abi3.so", "_bin/understage", "_bin/libunderstage_ggml.so"}
MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
SYSTEM_LIBRARY = r"(libc|libm|libdl|libpthread|librt|libutil|libgcc_s|ld-linux-[\w-]+)\.so\.\d"


@pytest.mark.parametrize("processor", MACHINES)
def test_auditwheel_agrees_with_the_tag(wheels, processor):
    assert "-cp39-abi3-" in wheels[processor].name
    command = [sys.executable, "-m", "auditwheel", "show", wheels[processor]]
    report = " ".join(subprocess.check_output(command, text=True).split())
    [minor] = re.findall(rf'following platform tag: "manylinux_2_(\d+)_{processor}"', report)
    assert int(minor) <= 28


@pytest.mark.parametrize("processor", MACHINES)
def test_every_file_has_its_digest_in_the_record(wheels, processor, tmp_path):
    command = [sys.executable, "-m", "wheel", "unpack", "--dest", tmp_path, wheels[processor]]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("processor", MACHINES)
def test_the_programs_need_nothing_from_the_machine_that_built_them(wheels, processor):
    with zipfile.ZipFile(wheels[processor]) as wheel:
        files = {name.removeprefix("understage/"): wheel.read(name) for name in wheel.namelist()}
        assert wheel.getinfo("understage/_bin/understage").external_attr >> 16 & 0o111
    assert {name for name, data in files.items() if data.startswith(b"\x7fELF")} == PROGRAMS
    for name in PROGRAMS:
        elf = ELFFile(io.BytesIO(files[name]))
        assert elf["e_machine"] == MACHINES[processor]
        for tag in elf.get_section_by_name(".dynamic").iter_tags():
            assert tag["d_tag"] not in ("DT_RPATH", "DT_RUNPATH"), name
            assert tag["d_tag"] != "DT_NEEDED" or re.fullmatch(SYSTEM_LIBRARY, tag.needed), name
        # A function that the old glibc lacks is left without a version, where auditwheel misses it.
        versions = elf.get_section_by_name(".gnu.version")
        for index, symbol in enumerate(elf.get_section_by_name(".dynsym").iter_symbols()):
            is_needed = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"].bind == "STB_GLOBAL"
            if is_needed and not re.match("_?Py", symbol.name):
                assert isinstance(versions.get_symbol(index)["ndx"], int), symbol.name
        # ARM kernels may have pages of 64 KiB.
        if processor == "aarch64":
            assert all(part["p_align"] >= 1 << 16 for part in elf.iter_segments("PT_LOAD")), name


def test_python_and_the_command_serve_the_same_rows(shell, tmp_path):
    script = """
import ctypes, sys, understage
assert understage.__file__.startswith(sys.prefix), understage.__file__
rows = understage.open("qwen").gather(list(range(1, 101)), dtype="f32")
open("from-python", "wb").write(ctypes.string_at(rows.address, rows.nbytes))
"""
    shell("command -v cargo || command -v rustc", status=1)
    shell("understage synth qwen qwen --size 8MiB && seq 100 > tokens")
    shell("understage gather qwen --tokens tokens --dtype f32 --out from-command")
    shell(f"python -c {shlex.quote(script)}")
    rows = (tmp_path / "from-command").read_bytes()
    assert len(set(rows)) > 10
    assert (tmp_path / "from-python").read_bytes() == rows


def test_the_command_finds_its_plug_in(shell):
    # `true` is no llama.cpp, so this gets as far as finding the plug-in and running it.
    assert "true ran no llama.cpp" in shell("understage llama -- true", status=1).stderr
