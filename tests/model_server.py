"""An OpenAI-compatible chat server on loopback, which keeps its own log of what it was asked."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Answer:
    text: str | None = ""
    finish_reason: str = "stop"
    refusal: str | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    raw: str | None = None  # The whole body, in place of a completion.


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        prompt = body["messages"][-1]["content"]
        answer = self.server.answer(prompt) if self.path == "/v1/chat/completions" else Answer(status=404)
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        message = {"role": "assistant", "content": answer.text, "refusal": answer.refusal}
        completion = {
            "choices": [{"index": 0, "message": message, "finish_reason": answer.finish_reason}],
            "usage": {"prompt_tokens": len(prompt.split()), "completion_tokens": len((answer.text or "").split())},
        }
        content = (json.dumps(completion) if answer.raw is None else answer.raw).encode()
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            **answer.headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Completions)
        self.answer, self.bodies, self.headers = answer, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for body in self.bodies]


@contextmanager
def model_server(answer):
    """`answer` is a function from the last message to a text or an `Answer`, or a list of those to give in turn."""
    server = ModelServer(answer if callable(answer) else lambda prompt: answer.pop(0))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
