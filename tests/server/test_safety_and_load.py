"""Who is let in, what is refused at once, and what one client's trouble does to the others."""

import concurrent.futures
import contextlib
import json
import logging
import socket
import threading

import anthropic
import machine
import model_files
import openai
import pytest
import serving
from serving import ASK, wait_until

import linattn
from linattn.server.pacer import Pacer
from linattn.server.warmup import warm_up

CHAT = "/v1/chat/completions"
SHORT = {"messages": ASK, "max_tokens": 4}
LONG = {"messages": ASK, "max_tokens": 1900, "ignore_eos": True}
ROUTES = {
    CHAT: SHORT,
    "/v1/completions": {"prompt": "x", "max_tokens": 4},
    "/v1/responses": {"input": "x", "max_output_tokens": 4},
    "/v1/messages": SHORT,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return serving.load(model_files.build("qwen3_5"), tmp_path_factory.mktemp("model"))


@pytest.fixture
def server(model):
    with serving.on_thread(model) as client:
        yield client


@contextlib.contextmanager
def paused(engine):
    """No step begins meanwhile."""
    may_step = threading.Event()
    step = engine.step
    engine.step = lambda: may_step.wait() and step()
    try:
        yield
    finally:
        may_step.set()
        del engine.step


def content(response):
    return json.loads(response.text)["choices"][0]["message"]["content"]


def expected(model):
    return model.generate(ASK, max_tokens=4).message["content"]


# Who is let in


def test_a_web_page_cannot_call(server):
    for origin in ("https://page.example", "null", "http://localhost:3000"):
        response = server.send(CHAT, SHORT, {"Origin": origin, "Content-Type": "text/plain"})
        assert response.status == 403 and "--allow-origin" in response.text
        assert response.getheader("Access-Control-Allow-Origin") is None
    for host in ("page.example:8080", "localhost.page.example", "127.0.0.1.page.example"):
        response = server.send("/v1/models", headers={"Host": host})
        assert response.status == 403 and "--allow-host" in response.text
    for host in ("localhost:8080", "LOCALHOST", "[::1]:8080"):
        assert server.send("/v1/models", headers={"Host": host}).status == 200
    assert server.metric("prompt_tokens_total") == 0


def test_an_allowed_page_can_call(model):
    page = {"Origin": "https://page.example"}
    with serving.on_thread(model, allowed_origins=[page["Origin"]], api_key="secret") as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = server.send(CHAT, None, page | asking, method="OPTIONS")
        call = server.send(CHAT, SHORT, page | {"Authorization": "Bearer secret"})
        for response in (preflight, call):
            assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (
                200,
                page["Origin"],
            )
        assert (
            server.send(CHAT, SHORT, {"Origin": "https://other.example", "x-api-key": "secret"}).status == 403
        )


def test_an_allowed_host_can_be_named(model):
    with serving.on_thread(model, allowed_hosts=["box"]) as server:
        assert server.send("/v1/models", headers={"Host": "box:8080"}).status == 200


def test_only_health_needs_no_key(model):
    with serving.on_thread(model, api_key="secret") as server:
        assert server.openai.chat.completions.create(model="any", **SHORT).usage.completion_tokens == 4
        assert server.anthropic.messages.create(model="any", **SHORT).usage.output_tokens == 4
        stranger = serving.Client(server.port, "secre")
        with pytest.raises(openai.AuthenticationError, match="key is missing or wrong"):
            stranger.openai.chat.completions.create(model="any", **SHORT)
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            stranger.anthropic.messages.create(model="any", **SHORT)
        assert [server.send(path).status for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert server.send("/v1/models", headers={"x-api-key": "naïve"}).status == 401


def test_no_prompt_is_logged_even_by_a_fault(server, caplog, monkeypatch):
    def fail(prompt, **options):
        raise KeyError(prompt)

    caplog.set_level(logging.DEBUG, "linattn")
    private = "my diagnosis"
    assert server.send(CHAT, SHORT | {"messages": [{"role": "user", "content": private}]}).status == 200
    assert server.send(CHAT, {"messages": [{"role": "user", "content": {private: 1}}]}).status == 400
    monkeypatch.setattr(server.engine, "submit", fail)
    assert server.send(CHAT, {"messages": [{"role": "user", "content": private}]}).status == 500
    assert "400: refused" in caplog.text and "unexpected KeyError" in caplog.text
    assert private not in caplog.text


# Limits


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff{}", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b'{"temperature": NaN}', "NaN"),
        (b"[" * 100000, "nested too deeply"),
        (b"{}", "Field required"),
    ],
    ids=["empty", "bytes", "list", "nan", "deep", "no-fields"],
)
def test_a_malformed_body_is_refused_on_every_route(server, body, cause):
    for route in (*ROUTES, "/v1/messages/count_tokens"):
        response = server.send(route, body)
        assert response.status == 400 and cause in json.loads(response.text)["error"]["message"]


def test_an_unknown_route_gets_an_error_in_json(server):
    assert "stores no responses" in json.loads(server.send("/v1/responses/resp_1").text)["error"]["message"]
    assert json.loads(server.send("/v1/messages/batches").text)["error"]["type"] == "not_found_error"
    assert server.send(CHAT).status == 405


def test_a_large_body_is_refused_before_it_has_arrived(server):
    declared = server.send(CHAT, b"", {"Content-Length": str(2**40)})
    assert declared.status == 413 and "--max-body" in declared.text
    unending = b"100001\r\n" + b" " * (2**20 + 1) + b"\r\n"
    assert server.send(CHAT, unending, {"Transfer-Encoding": "chunked"}).status == 413


def test_a_body_that_never_comes_holds_up_nobody(model, monkeypatch):
    monkeypatch.setattr("linattn.server.app.BODY_SECONDS", 0.5)
    with serving.on_thread(model, max_sequences=1, max_queue=0) as server:
        slow = server.begin(CHAT, b"{", {"Content-Length": "100"})
        with contextlib.closing(slow):
            assert content(server.send(CHAT, SHORT)) == expected(model)
            assert slow.getresponse().status == 408


def test_a_full_queue_refuses_at_once_and_recovers(model):
    with serving.on_thread(model, max_sequences=1, max_queue=1) as server:
        with paused(server.engine):
            admitted = [server.begin(CHAT, SHORT) for _ in range(2)]
            wait_until(lambda: server.metric("open_answers") == 2)
            refused = server.send(CHAT, SHORT)
            assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
        for connection in admitted:
            with contextlib.closing(connection):
                assert connection.getresponse().status == 200
        assert content(server.send(CHAT, SHORT)) == expected(model)


def test_more_tokens_than_memory_holds_are_no_error(model, monkeypatch):
    serving.dictate(monkeypatch, "The Nile")
    with serving.on_thread(model, memory_limit=200_000) as server:
        with pytest.raises(linattn.InputError, match="memory_limit"):
            server.engine.submit(ASK, max_tokens=32000)
        assert content(server.send(CHAT, SHORT | {"max_tokens": 32000})) == "The Nile"


# Trouble


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_is_cancelled(server, streams):
    with paused(server.engine):
        with contextlib.closing(server.begin(CHAT, LONG | {"stream": streams, "n": 2})):
            wait_until(lambda: len(server.engine.scheduler.unfinished) == 2)
        wait_until(lambda: server.metric('answers_total{finish_reason="cancelled"}') == 2)
    assert not server.engine.busy and server.metric("open_answers") == 0
    wait_until(lambda: server.metric(f'requests_total{{route="{CHAT}",status="499"}}') == 1)


def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(model):
    with serving.on_thread(model, max_sequences=1, max_queue=0) as server:
        wait_until(lambda: server.listener.started)
        server.listener.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        fields = LONG | {"max_tokens": 300, "stream": True, "logprobs": True, "top_logprobs": 20}
        with contextlib.closing(server.begin(CHAT, fields)) as slow:
            wait_until(lambda: server.metric("generated_tokens_total") == 300)
            assert content(server.send(CHAT, SHORT)) == expected(model)
            assert server.metric(f'requests_total{{route="{CHAT}",status="200"}}') <= 1  # it is still blocked
            events = [json.loads(line[6:]) for line in slow.getresponse() if line.startswith(b"data: {")]
    logprobs = [event["choices"][0]["logprobs"] for event in events]
    assert sum(len(each["content"]) for each in logprobs if each) == 300


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        (CHAT, b": keep-alive\n"),
        ("/v1/messages", b"event: ping\n"),
        ("/v1/responses", b"event: response.in_progress\n"),
    ],
)
def test_a_silent_stream_is_kept_alive(server, monkeypatch, route, sign):
    monkeypatch.setattr("linattn.server.delivery.KEEP_ALIVE_SECONDS", 0.02)
    with (
        paused(server.engine),
        contextlib.closing(server.begin(route, ROUTES[route] | {"stream": True})) as client,
    ):
        signs = (line for line in client.getresponse() if line == sign)
        assert [next(signs) for _ in range(3)] == [sign] * 3


def test_a_drivers_passing_failure_harms_no_answer(server, model, monkeypatch):
    reference = model.generate(ASK, max_tokens=12).message["content"]
    forward = model.decoder.forward
    failures = iter([False, False, True, False, False, False, True, True])

    def flaky(*arguments, **options):
        if next(failures, False):
            raise linattn.BackendError("the device was lost")
        return forward(*arguments, **options)

    monkeypatch.setattr(model.decoder, "forward", flaky)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda _: server.send(CHAT, SHORT | {"max_tokens": 12}), range(3)))
    assert list(map(content, responses)) == [reference] * 3
    assert server.metric("failed_steps_total") == 3


def test_a_request_that_fails_every_step_is_given_up_alone(server, model, monkeypatch):
    reference = expected(model)
    forward = model.decoder.forward

    def allergic(table, inputs, *others, **options):
        if any(list(own.tokens[:3]) == [7, 7, 7] for own in inputs):
            raise linattn.BackendError("a kernel did not compile")
        return forward(table, inputs, *others, **options)

    monkeypatch.setattr(model.decoder, "forward", allergic)
    with paused(server.engine):
        good = server.begin(CHAT, SHORT)
        wait_until(lambda: server.engine.busy)
        bad = server.begin("/v1/completions", {"prompt": [7, 7, 7]})
        wait_until(lambda: len(server.engine.scheduler.unfinished) == 2)
    with contextlib.closing(good), contextlib.closing(bad):
        assert json.load(good.getresponse())["choices"][0]["message"]["content"] == reference
        response = bad.getresponse()
        assert response.status == 500 and b"did not compile" in response.read()


def test_a_stream_ends_with_its_error_in_each_protocol(server, model, monkeypatch):
    def fail(*arguments, **options):
        raise linattn.BackendError("the device was lost")

    monkeypatch.setattr(model.decoder, "forward", fail)
    with pytest.raises(openai.APIError, match="the device was lost"):
        list(server.openai.chat.completions.create(model="any", stream=True, **SHORT))
    with pytest.raises(anthropic.APIError, match="the device was lost"):
        list(server.anthropic.messages.create(model="any", stream=True, **SHORT))
    *_, last = server.openai.responses.create(model="any", input="x", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "the device was lost")


def test_an_answer_that_outlasts_a_shutdown_gets_an_error(server):
    with paused(server.engine), contextlib.closing(server.begin(CHAT, LONG)) as client:
        wait_until(lambda: server.engine.busy)
        server.listener.should_exit = True
        response = client.getresponse()
        assert response.status == 500 and b"shutting down" in response.read()


def test_streams_take_turns_but_a_first_token_and_an_end_do_not_wait(model):
    engine = linattn.Engine(model)
    requests = [engine.submit([1]) for _ in range(9)]
    pacer = Pacer()
    assert pacer.due(requests, now=0) == requests
    turns = [pacer.due(requests, now=0.007 * step) for step in range(1, 5)]
    assert turns == [requests[:3], requests[3:6], requests[6:], requests[:3]]
    requests[0].cancel()
    assert pacer.due(requests, now=0.028) == requests[:1]
    assert set(pacer.due([], now=1)) == set(requests[1:])


def test_metrics_count_what_was_served(server, model):
    usages = [server.openai.chat.completions.create(model="any", **SHORT).usage for _ in range(2)]
    assert server.metric("prompt_tokens_total") == sum(usage.prompt_tokens for usage in usages)
    assert server.metric("cached_tokens_total") == sum(x.prompt_tokens_details.cached_tokens for x in usages)
    assert server.metric("generated_tokens_total") == 8
    assert server.metric("first_token_seconds_count") == 2


def test_no_kernel_is_compiled_after_the_warm_up(tmp_path):
    device = machine.open_device("opencl")
    model = linattn.load_model(
        serving.save(model_files.build("llama", num_hidden_layers=1), tmp_path), device
    )
    warm_up(model, linattn.Engine(model, max_sequences=4), 4, {})
    compiled = len(device.runtime.pipelines)
    with serving.on_thread(model, max_sequences=4) as server:
        for words, fields in ((1, {}), (40, {"n": 3, "temperature": 0.7}), (150, {"presence_penalty": 1})):
            messages = [{"role": "user", "content": "river " * words}]
            assert server.send(CHAT, {"messages": messages, "max_tokens": 8} | fields).status == 200
    assert len(device.runtime.pipelines) == compiled
