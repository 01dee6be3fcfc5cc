import pytest

from accelshim.base.errors import OptionError
from accelshim.cli.prompts import read_prompts

PROMPTS = ["灯台, at dusk", '"quoted"; # not a comment', "منارة 🌊", "one\u2028prompt"]


def read(tmp_path, data):
    (path := tmp_path / "prompts.txt").write_bytes(data)
    return read_prompts(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\r\n\u3000\r\n\r\n"])
def test_encodings_line_ends_and_blank_lines_change_nothing(tmp_path, encoding, end):
    assert read(tmp_path, end.join(PROMPTS).encode(encoding)) == PROMPTS
    assert read(tmp_path, end.join(["", *PROMPTS, ""]).encode(encoding)) == PROMPTS


def test_files_joined_with_their_byte_order_marks(tmp_path):
    assert read(tmp_path, "a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig")) == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no prompts"),
        (b"\xef\xbb\xbf\r\n \r\n", "has no prompts"),
        ("tea\ncafé au lait".encode("cp1252"), "Line 2 of .* is not valid UTF-8"),
        (b"PK\x03\x04\x14\0\0\0", "is not text"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused(tmp_path, data, message):
    with pytest.raises(OptionError, match=message):
        read(tmp_path, data)
