"""The page on Django and Flask, under gunicorn and beside a real worker."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psycopg

import perdure
from tests.support.services import new_database
from tests.support.waiting import eventually

# gunicorn loads this in its master, which so has used the client before it forks.
WARM = """
import flask_shop
flask_shop.client.runs()
"""


@contextmanager
def process(*arguments, **options):
    with subprocess.Popen([sys.executable, "-m", *arguments], text=True, **options) as started:
        try:
            yield started
        finally:
            started.terminate()
    assert started.returncode == 0


@contextmanager
def gunicorn(*arguments):
    """A client of the server. The socket is listening already, so requests wait until a worker is up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        options = ["--preload", "--workers=2", f"--bind=fd://{fd}", "--no-control-socket"]
        with (
            process("gunicorn", *options, *arguments, pass_fds=[fd]),
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as web,
        ):
            yield web


@contextmanager
def worker(pays):
    with process("perdure", "worker", "refunds.py", stdout=subprocess.PIPE) as started:
        yield
        started.terminate()
        assert started.communicate()[0] == pays


def serve_flask(page):
    def ask(user, method, path, **body):
        return web.request(method, path, headers={"X-Login": user}, json=body or None)

    Path("warm.py").write_text(WARM)
    with gunicorn("--threads=4", "--config=warm.py", "flask_shop:app") as web:
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda _: ask("customer", "PUT", "/refunds/42", cents=1999), range(16))
            assert {each.status_code for each in replies} == {202}
        assert ask("customer", "PUT", "/refunds/42", cents=1).status_code == 409
        assert ask("neighbour", "GET", "/refunds/42").status_code == 404
        assert ask("", "GET", "/refunds/42").status_code == 401
        assert ask("customer", "GET", "/refunds/42").json() == {"status": "queued", "answer": None}
        with worker(pays="Paying 1999 cents for order 42\n"):
            [request] = page.wait(eventually(lambda: ask("boss manager", "GET", "/approvals").json()))
            assert ask("customer", "POST", f"/approvals/{request['id']}").status_code == 403
            assert ask("boss manager", "POST", f"/approvals/{request['id']}").status_code == 204
            answer = page.wait(eventually(lambda: ask("customer", "GET", "/refunds/42").json()["answer"]))
    assert answer == "Refunded order 42."


def serve_django(page):
    url = page.enter(new_database(page.fixture("postgres_url")))
    page.patch.setenv("PERDURE_URL", url)
    client = page.enter(perdure.Client())
    assert client.runs() == []  # which also makes the schema
    db = page.enter(psycopg.connect(url, autocommit=True))
    db.execute("CREATE TABLE orders (id text, cents int, returned bool CHECK (id = '42' OR NOT returned))")
    db.execute("INSERT INTO orders VALUES ('42', 1999, false), ('cannot be returned', 5, false)")
    with gunicorn("django_shop") as web, worker(pays="Paying 1999 cents for order 42\n"):
        assert web.post("/orders/cannot be returned/return").status_code == 500
        assert web.get("/refunds/cannot be returned").status_code == 404
        for _ in range(2):
            assert web.post("/orders/42/return").json() == {"run": "refund-42"}
        [request] = client.get("refund-42").wait().requests
        client.approve(request.id)
        assert page.wait(eventually(lambda: web.get("/refunds/42").json()["answer"])) == "Refunded order 42."
    assert [each.id for each in client.runs()] == ["refund-42"]
    assert db.execute("SELECT id FROM orders WHERE returned").fetchall() == [("42",)]
