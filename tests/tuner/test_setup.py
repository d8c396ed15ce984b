"""These tests check that a mistake in an address, a key or an option gets an error that names it."""

import os
import socket

import pytest

import tunepool
from support import tunepool_command
from tunepool.protocol.keys import read_pair, read_public


@pytest.fixture
def error_of(tmp_path, monkeypatch):
    """Make the keys `keys/a` and `b`, and return a function that runs a failing command and returns its output."""
    monkeypatch.chdir(tmp_path)
    tunepool_command(tmp_path, "keygen", "keys/a", "b")
    return lambda line: tunepool_command(tmp_path, *line.split(), status=1)


def test_keygen_keeps_the_secret_private(error_of, tmp_path):
    pair = read_pair("keys/a.key_secret")
    assert pair.public == read_public("keys/a.key") != read_public("b.key")
    assert pair.secret not in (tmp_path / "keys/a.key").read_text() + repr(pair)
    assert os.stat("keys/a.key_secret").st_mode & 0o777 == 0o600


def test_keygen_writes_nothing_if_one_of_the_keys_exists(error_of):
    pair = read_pair("keys/a.key_secret")
    assert "keys/a.key exists" in error_of("keygen c keys/a")
    assert read_pair("keys/a.key_secret") == pair
    assert not os.path.exists("c.key")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n")])
def test_a_key_survives_an_editor(error_of, tmp_path, encoding, newline):
    (tmp_path / "copy").write_text((tmp_path / "b.key_secret").read_text().strip(), encoding, newline=newline)
    assert read_pair("copy") == read_pair("b.key_secret")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no key file"),
        ("public-key", "is no key file"),
        ('public-key = "short"', "40 characters"),
        (f'public-key = "{"#" * 40}"', "40 characters"),
        (f'public-key = "{"é" * 20}"', "40 characters"),
        (f'public-key = "{"a" * 40}"', "holds no secret key"),
        (f'public-key = "{"a" * 40}"\nsecret-key = "{"b" * 40}"', "does not belong"),
    ],
)
def test_a_damaged_key_is_named(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=f"file.*{message}"):
        read_pair(tmp_path / "file")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --listen tcp://127.0.0.1:0", "TCP needs --key"),
        ("serve --listen tcp://127.0.0.1:0 --key b.key_secret --allow b.key", "must be a folder"),
        ("serve --listen tcp://127.0.0.1:0 --key b.key --allow keys", "holds no secret key"),
        ("serve --listen tcp://127.0.0.1:0 --key c.key --allow keys", "No such file"),
        ("serve --listen ipc:///a/b --allow keys", "are for TCP"),
        ("serve --listen localhost:80", "is no address"),
        ("serve --listen ipc://@abstract", "is no address"),
        ("serve --listen tcp://127.0.0.1:65536", "is no address"),
        (f"serve --listen ipc:///{'x' * 120}", "holds 107 bytes"),
        ("serve --listen ipc:///a/b --metrics host", "PORT or HOST:PORT"),
        ("serve --listen ipc:///a/b --devices tpu", "unknown device 'tpu'"),
        ("worker --connect tcp://127.0.0.1:1", "needs your secret key"),
        ("worker --connect tcp://*:1", "is for listening"),
        ("worker --connect ipc:///a/b --devices none --cores 0", "nothing to add"),
        ("status --connect ipc:///no/such/socket", "no coordinator answers"),
    ],
)
def test_bad_options_are_named(error_of, line, message):
    assert message in error_of(line)


def test_a_socket_in_a_folder_that_others_can_enter_is_refused_by_both_ends(error_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # A socket's path must be short.
    folder.chmod(0o755)
    for verb in ("serve --cores 0 --listen", "status --connect"):
        assert "must be yours and have mode 0700" in error_of(f"{verb} ipc://{folder}/socket")


def test_a_file_in_the_place_of_the_socket_is_left_alone(error_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    folder.chmod(0o700)
    (folder / "notes").write_text("mine")
    assert "no socket" in error_of(f"serve --cores 0 --listen ipc://{folder}/notes")
    assert (folder / "notes").read_text() == "mine"


def test_a_port_that_is_taken_or_does_not_answer_is_named(error_of):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert "already in use" in error_of(f"serve --cores 0 --listen {address} --key b.key_secret --allow keys")
        with pytest.raises(ConnectionError, match=f"no coordinator answers at {address}"):
            tunepool.connect(address, key="b.key_secret", server_key="keys/a.key")
