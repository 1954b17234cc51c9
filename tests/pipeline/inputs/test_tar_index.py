"""The padding and the extended headers of tars."""

import io
import shutil
import subprocess
import tarfile
import tracemalloc

import pytest

from pipeline.inputs.readers.tar_index import list_tar_members
from tests import data
from tnf_core.errors import ShardError


def make_small_tar(member_count, extension="jpg"):
    """Return a padded tar in which each member takes 1,024 bytes."""
    return data.make_tar((f"{index}.{extension}", b"1") for index in range(member_count))


def fill_tail_with_zeros(content, byte_count):
    return content[:-byte_count] + bytes(byte_count)


def count_members(content):
    return len(list_tar_members(io.BytesIO(content), "a.tar"))


@pytest.mark.skipif(not shutil.which("tar"), reason="no tar on the PATH")
@pytest.mark.parametrize("blocking_factor", [1, 2, 4, 8, 10, 16, 20])
def test_padding_of_the_tar_command_is_accepted(tmp_path, blocking_factor):
    for block_count in range(21):
        (tmp_path / "a.txt").write_bytes(b"a" * 512 * block_count)
        command = ["tar", "-b", str(blocking_factor), "-cf", "a.tar", "a.txt"]
        subprocess.run(command, cwd=tmp_path, check=True)
        content = (tmp_path / "a.tar").read_bytes()
        assert (count_members(content), count_members(content * 2)) == (1, 2)


@pytest.mark.parametrize("member_count", [36, 37, 38, 40, 41])
def test_unpadded_tar_with_a_zeroed_tail_is_rejected(member_count):
    content = make_small_tar(member_count)[: 1024 * (member_count + 1)]
    assert count_members(content) == member_count
    with pytest.raises(ShardError, match=r"a\.tar is corrupt: it is zero-filled from byte"):
        count_members(fill_tail_with_zeros(content, 8192))


@pytest.mark.parametrize("extension", ["cls", "json", "txt", "png"])
def test_zeros_that_start_within_a_member_are_rejected(extension):
    with pytest.raises(ShardError, match=rf"zero-filled from within '32\.{extension}'"):
        count_members(fill_tail_with_zeros(make_small_tar(39, extension), 7680))


def test_last_member_may_end_with_zeros_if_its_format_allows_that():
    assert count_members(data.make_tar([("a.npy", bytes(2000))])) == 1
    assert count_members(data.make_tar([("a.txt", "a\n".encode("utf-16"))])) == 1
    assert count_members(data.make_tar([("a.txt", b"")])) == 1


def test_tail_zeroed_from_a_header_of_the_last_record_equals_a_valid_tar():
    """This is the undecidable case that docs/data.md describes."""
    assert fill_tail_with_zeros(make_small_tar(39), 8192) == make_small_tar(32)
    assert count_members(make_small_tar(32)) == 32


def make_header(header_type, size):
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = header_type, size
    return header.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize("header_type", [b"L", b"K", b"x", b"g", b"X"])
@pytest.mark.parametrize("preceding_count", [0, 1])
def test_oversized_extended_header_is_rejected_unread(tmp_path, header_type, preceding_count):
    with open(tmp_path / "a.tar", "w+b") as file:
        file.write(make_small_tar(1)[: 1024 * preceding_count] + make_header(header_type, 64 << 20))
        file.truncate(65 << 20)
        tracemalloc.start()
        try:
            with pytest.raises(ShardError, match="67108864 bytes, over the limit of 1 MiB"):
                list_tar_members(file, "a.tar")
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()


def test_chain_of_extended_headers_is_a_shard_error():
    with pytest.raises(ShardError, match="corrupt"):
        count_members(make_header(b"L", 0) * 5000 + make_small_tar(1))


def test_long_name_is_listed():
    name = "directory/" * 400 + "a.jpg"
    assert list_tar_members(io.BytesIO(data.make_tar([(name, b"1")])), "a.tar")[0].name == name
