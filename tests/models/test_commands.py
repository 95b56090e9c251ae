"""linattn-generate and linattn-check --model, as a user runs them."""

import io
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys

import machine
import model_files
import pytest
import tokenizer_files
from click.testing import CliRunner
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

import linattn
from linattn.cli import bench, check, generate

GREEDY = ("--backend=numpy", "--max-tokens=9", "--temperature=0")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_files.save(model_files.build("qwen3_5"), tmp_path_factory.mktemp("model"), with_text=True)


def run(command, *arguments, **options):
    return CliRunner().invoke(command.main, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize(
    "piped",
    [
        None,
        "naïve\nriver\n".encode(),
        "naïve\r\nriver\r\n".encode("utf-8-sig"),
        "naïve\rriver\r".encode(),
        "naïve\nriver\n\n\n".encode(),
    ],
)
def test_the_answer_goes_to_standard_output_and_the_rest_to_standard_error(folder, piped):
    prompt = "naïve\nriver"
    done = run(generate, folder, *[prompt] * (not piped), *GREEDY, input=piped)
    expected = linattn.load_model(folder, "numpy").generate(
        [{"role": "user", "content": prompt}], max_tokens=9
    )
    assert (done.exit_code, done.stdout_bytes.decode()) == (0, expected.text + "\n")
    assert "9 tokens" in done.stderr and "tokens/s" in done.stderr


def test_raw_text_keeps_the_empty_line_at_its_end(folder):
    done = run(generate, folder, "--raw", *GREEDY, input=b"river\r\n\r\n")
    expected = linattn.load_model(folder, "numpy").generate("river\n", max_tokens=9)
    assert done.stdout_bytes.decode() == expected.text + "\n"


def test_a_pipe_and_a_prompt_are_both_used(folder):
    both, joined = (
        run(generate, folder, prompt, *GREEDY, input=piped)
        for prompt, piped in (("question", b"text\n"), ("text\n\nquestion", None))
    )
    assert both.stdout == joined.stdout != run(generate, folder, "question", *GREEDY).stdout


def test_a_thinking_model_samples_as_its_makers_advise_unless_its_files_say(folder, tmp_path):
    model, hello = linattn.load_model(folder, "numpy"), [{"role": "user", "content": "Hello"}]
    advised = model.generate(hello, max_tokens=30, seed=1, top_p=0.95, top_k=20, presence_penalty=1.5)
    arguments = ("Hello", "--backend=numpy", "--max-tokens=30", "--seed=1")
    assert run(generate, folder, *arguments).stdout_bytes.decode() == advised.text + "\n"
    (shutil.copytree(folder, tmp_path / "told") / "generation_config.json").write_text('{"do_sample": false}')
    greedy = model.generate(hello, max_tokens=30)
    assert run(generate, tmp_path / "told", *arguments).stdout_bytes.decode() == greedy.text + "\n"


def test_a_terminal_gets_no_escape_sequence_and_a_pipe_gets_utf_8(folder, monkeypatch):
    text = "\x1b]0;a\x07\x9b漢\n"
    tokens = linattn.load_model(folder, "numpy").tokenize(text)
    tokenizer_files.dictate(monkeypatch, tokens)
    arguments = [str(folder), "Hello", "--backend=numpy", f"--max-tokens={len(tokens)}"]
    assert CliRunner(charset="cp1252").invoke(generate.main, arguments).stdout_bytes.decode() == text + "\n"
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda stream: stream.name == "<stdout>")
    assert run(generate, *arguments).stdout == "\\x1b]0;a\\x07\\x9b漢\n\n"


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_a_chat_takes_pastes_and_commands_and_says_how_to_go_on(folder, monkeypatch):
    model, asked = linattn.load_model(folder, "numpy"), []
    tokenizer_files.dictate(monkeypatch, model.tokenize("<think>a</think>b<|im_end|>"))
    typed = [
        "one\ntwo\nthree\r",
        "\x1b[200~four\rfive\x1b[201~\r",
        "~" * 2000 + "\r",
        "/clear\r",
        "six\r",
        "/exit\r",
    ]

    def answer(messages):
        asked.append([message["content"] for message in messages])
        return model.generate(messages, stop_token_ids=[2])

    with create_pipe_input() as keyboard, create_app_session(keyboard):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", Screen())
            read_turn = generate.turn_reader(["/clear", "/exit"])
        monkeypatch.setattr(
            generate, "turn_reader", lambda _: lambda: keyboard.send_text(typed.pop(0)) or read_turn()
        )
        monkeypatch.setattr(generate, "say", asked.append)
        generate._chat(answer, [])
    _, first, second, _, advice, _, last = asked
    assert (first, second, last) == (["one\ntwo\nthree"], [*first, "b", "four\nfive"], ["six"])
    assert "/clear" in advice and not typed


def test_a_model_without_a_template_says_that_it_continues_the_prompt(folder, tmp_path):
    (shutil.copytree(folder, tmp_path / "base") / "chat_template.jinja").unlink()
    done = run(generate, tmp_path / "base", "river", "--backend=numpy", "--max-tokens=1")
    assert done.exit_code == 0 and "no chat template" in done.stderr


@pytest.mark.parametrize(("redirection", "cause"), [("<&-", "closed"), ("river >/dev/full", "No space left")])
def test_a_stream_that_cannot_be_used_is_named(folder, redirection, cause):
    shell = ["sh", "-c", f'"$@" --backend=numpy --max-tokens=2 {redirection}', "sh"]
    done = machine.python("-m", "linattn.cli.generate", folder, under=shell, env={"PYTHONUNBUFFERED": ""})
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert done.returncode == 2


@pytest.mark.parametrize("command", [bench, check, generate])
@pytest.mark.parametrize("value", ["nan", "inf", "-inf", "-1"])
def test_every_numeric_option_refuses_what_is_no_amount(command, value):
    numeric = [x.opts[0] for x in command.main.params if x.type.name.startswith(("float", "integer"))]
    assert numeric
    for option in set(numeric) - ({"--presence-penalty", "--frequency-penalty"} if value == "-1" else set()):
        done = run(command, f"{option}={value}", *["absent.gguf"] * (command is generate))
        assert done.exit_code == 2 and f"Invalid value for '{option}'" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "piped", "complaint"),
    [
        ([], b"", "empty"),
        ([], "river".encode("utf-16"), "UTF-8"),
        ([], "river".encode("utf-16-le"), "UTF-8"),
        (["hi", "--template-option=thinkng=false"], None, "thinkng"),
        (["hi", "--temperature=nan"], None, "temperature"),
        (["hi", "--raw", "--system=x"], None, "--raw"),
    ],
)
def test_bad_input_exits_with_2(folder, arguments, piped, complaint):
    done = run(generate, folder, "--backend=numpy", *arguments, input=piped)
    assert (done.exit_code, done.stdout.strip()) == (2, "")
    assert complaint in done.stderr


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(folder):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "linattn.cli.generate", folder, "--backend=numpy", "--max-tokens=300"]
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--ignore-eos"], **streams, cwd=machine.ROOT) as chat:

        def read(stream, until):
            seen = b""
            while until not in seen or not seen:
                assert select.select([stream], [], [], 120)[0], seen
                seen += os.read(stream.fileno(), 4096) or pytest.fail(repr(seen))
            return seen

        try:
            read(chat.stderr, b"> ")
            os.write(ours, b"one\n")
            read(chat.stdout, b"")
            chat.send_signal(signal.SIGINT)
            assert b"interrupted" in read(chat.stderr, b"> ")
            os.write(ours, b"two\n")
            assert b"300 tokens" in read(chat.stderr, b"> ")
            os.write(ours, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()


def check_model(folder, spec, code):
    done = run(check, "--model", folder, "--backend", spec, "--json")
    assert done.exit_code == code, done.output
    return json.loads(done.stdout)


def test_a_model_is_checked_layer_by_layer(api, folder):
    cases = {result["case"] for result in check_model(folder, api.spec, 0)["results"]}
    assert {
        f"{name}/{place}" for name in ("prompt", "decode") for place in ("layer-2", "head", "whole")
    } < cases


@pytest.mark.parametrize("family", ["granite_h_moe", "olmo_hybrid", "falcon_h1", "kimi_linear"])
def test_the_check_knows_every_familys_blocks(family, tmp_path):
    results = check_model(model_files.save(model_files.build(family), tmp_path), "numpy", 0)["results"]
    assert len(results) == 3 * 6


def test_the_first_op_that_differs_is_named(folder, plant):
    plant("rope", "fma(a, turn.x, -b * turn.y)", "fma(a, turn.x, b * turn.y)", "vulkan")
    *right, wrong = check_model(folder, "vulkan", 1)["results"]
    assert all(result["ok"] for result in right)
    assert (wrong["op"], wrong["case"], wrong["status"]) == ("rope", "prompt/layer-1", "mismatch")


def test_a_model_that_cannot_be_read_is_a_problem_of_the_check():
    assert "absent.gguf" in check_model("absent.gguf", "numpy", 2)["problems"][0]
