"""Turning a saved file into text."""

import codecs
from pathlib import Path
from unittest import TestCase

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchlock.base.errors import BadInputError
from benchlock.base.files import read_text

MARKS = {
    "utf-8": (b"", codecs.BOM_UTF8),
    "utf-16-le": (codecs.BOM_UTF16_LE,),
    "utf-16-be": (codecs.BOM_UTF16_BE,),
}


def read(data, **how):
    Path("file").write_bytes(data)
    return read_text(Path("file"), **how)


@pytest.mark.slow
@given(st.text().filter(lambda text: not text.startswith(("\ufeff", "\0"))))
@example("")
@example("# coding: latin-1\nÃ©\r\n")
@example("\x1b[1m\x01\x02 ± \x1b[0m")
@example('{"a": [1, 2], "b": "±"} | x_y = f(*z) # é')
@example("+/v8 is how UTF-7 starts")
def test_unicode_reads_back_exactly_however_odd_it_looks(text):
    for encoding, marks in MARKS.items():
        for mark in marks:
            assert read(mark + text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_so_does_a_file_so_large_that_the_library_only_samples_it(encoding):
    text = "a" * 10**7 + "±"
    assert len(found := read(text.encode(encoding), limit=2**25)) == len(text)
    assert found[-2:] == "a±"


@pytest.mark.slow
@given(st.text(st.characters(codec="cp1252")))
def test_windows_1252_is_read_and_the_user_is_told(text):
    text = f"“Größe” ± {text} €\r\n"
    with TestCase().assertLogs("benchlock", "WARNING"):
        assert read(text.encode("cp1252")) == text


def test_bytes_of_no_known_encoding_are_refused():
    with pytest.raises(BadInputError, match="Save the file as UTF-8"):
        read("これは、日本語です。".encode("shift_jis"))


def test_a_file_past_the_limit_or_missing_is_refused():
    assert read(b"a" * 2048, limit=2048) == "a" * 2048
    with pytest.raises(BadInputError, match="past the limit of 2 KiB"):
        read(b"a" * 2049, limit=2048)
    with pytest.raises(BadInputError, match=r"FILE: No such file.*letter case"):
        read_text(Path("FILE"))
