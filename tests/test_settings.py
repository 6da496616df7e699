import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import perdure
from perdure import ConfigError
from perdure.infrastructure.config.settings import load


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, no_ambient_settings):
    monkeypatch.chdir(tmp_path)


def write(name, text, encoding="utf-8"):
    with open(name, "wb") as file:
        file.write(text.encode(encoding))


def test_each_source_gives_way_to_the_one_above(monkeypatch):
    write(
        "perdure.toml",
        "pool_size=1\nmax_depth=1\nconcurrency=1\nlease=1\ndrain=1\nlimits.cost_per_day=1\n"
        "[profiles.big]\nmax_depth=2\nconcurrency=2\nlease=2\ndrain=2\nlimits.cost_per_hour=2",
    )
    write(".env", "PERDURE_PROFILE=big\nPERDURE_CONCURRENCY=3\nPERDURE_LEASE=3\nPERDURE_DRAIN=3")
    for name, value in {"CONCURRENCY": "", "LEASE": "4", "DRAIN": "4", "LIMITS__COST_PER_MONTH": "4"}.items():
        monkeypatch.setenv(f"PERDURE_{name}", value)
    got = load(drain=5)
    assert (got.pool_size, got.max_depth, got.concurrency, got.lease, got.drain) == (1, 2, 3, 4, 5)
    assert got.limits.caps("any") == {"cost_per_day": 1, "cost_per_hour": 2, "cost_per_month": 4}


@pytest.mark.parametrize(
    "data",
    [
        "NAME=some long value here\r\n".encode("utf-16") + b"PERDURE_URL=sqlite:///a.db\r\n",
        "NAME=some long value here\r\n".encode("utf-16") + b"PERDURE_URL=sqlite:///ab.db\r\n",
        b"A=1\r\n" + "GREET=hi\r\n".encode("utf-16-le"),
    ],
    ids=["even length", "odd length", "utf-16 last"],
)
async def test_an_env_file_that_is_partly_utf_16_is_refused(tmp_path, data):
    (tmp_path / ".env").write_bytes(data)
    with pytest.raises(ConfigError, match="not text in one encoding"):
        async with perdure.connect():
            pass


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_variables_fill_the_file_and_leave_with_their_env_file(encoding):
    write("perdure.toml", 'url = "${PERDURE_DB}/${UNSET_NAME:-b}/$${c}"\nredis = "${UNSET_NAME}"')
    write(".env", "# note\r\nPART='${a}'\r\nexport PERDURE_DB = \"${PART}\" # why\r\n", encoding)
    assert load(redis="").url == "${a}/b/${c}"
    os.remove(".env")
    os.mkdir(".env")
    with pytest.raises(ConfigError, match=r"url in perdure.toml \(line 1\) needs the variable PERDURE_DB"):
        load()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (
            "perdure.toml",
            "# lase\n\nlase = 1\npoll = 1",
            "lase in perdure.toml (line 3). Did you mean lease?",
        ),
        ("perdure.toml", "[agent.a]\nmodel='x:y'", "(line 1). Did you mean agents?"),
        ("perdure.toml", "[limits.tenants.a]\n\ncost_per_dy=1", "(line 3). Did you mean cost_per_day?"),
        ("perdure.toml", "[limits]\nlease=1", "It belongs at the top of the file"),
        ("perdure.toml", "url = \u201csecret\u201d", "curly quotes"),
        ("perdure.toml", "url = '${secret'", "Write ${NAME}"),
        ("perdure.toml", "profiles = 1", "[profiles.NAME]"),
        (".env", "\n\nPERDURE_ULR=secret", "PERDURE_ULR in .env (line 3). Did you mean PERDURE_URL?"),
        (".env", "A=1\nPERDURE_LEASE=secret", "lease from PERDURE_LEASE in .env (line 2) is wrong"),
        (".env", "A=1\n\nPERDURE_URL: secret", ".env, line 3, cannot be read"),
        (".env", "PERDURE_URL=\u201csecret\u201d", "curly quotes"),
        (".env", "PART: secret\nPERDURE_URL=sqlite:///${PART}.db", ".env, line 1, cannot be read"),
        (".env", 'A="open\nPERDURE_URL=secret\nB="x"', ".env, line 1, cannot be read"),
        (".env", "PERDURE_PROFILE=prod", "no profile prod"),
    ],
)
async def test_a_mistake_gets_its_place_and_not_its_value(name, text, words):
    write(name, text)
    with pytest.raises(ConfigError) as raised:
        async with perdure.connect():
            pass
    assert words in str(raised.value) and "secret" not in str(raised.value)


def test_a_mistake_in_a_profile_gets_the_line_in_the_profile(monkeypatch):
    write("perdure.toml", "lease = 1\n[profiles.a]\nlease = 'soon'\n[profiles.b]\nlease = 2")
    monkeypatch.setenv("PERDURE_PROFILE", "a")
    with pytest.raises(ConfigError, match=r"profiles.a.lease in perdure.toml \(line 3\)"):
        load()


def test_only_a_near_miss_in_the_environment_is_an_error(monkeypatch, caplog):
    monkeypatch.setenv("PERDURE_REDIS_PORT", "tcp://service:6379")
    monkeypatch.setenv("PERDURE_COLOUR", "red")
    assert load().redis is None
    assert "PERDURE_COLOUR, so it is ignored" in caplog.text and "PORT" not in caplog.text
    monkeypatch.setenv("PERDURE_CONCURENCY", "1")
    with pytest.raises(ConfigError, match="Did you mean PERDURE_CONCURRENCY"):
        load()


HOSTS = 'source other.sh\nA="open\nB="x"\nPERDURE_URL=sqlite:///ours.db\nC=caf\xe9\nD: 1\nHOSTS_OWN=1\n'


async def test_connect_takes_its_settings_from_a_hosts_env_file_and_leaves_the_rest():
    write(".env", HOSTS, "latin-1")
    before = dict(os.environ)
    async with perdure.connect(worker=False):
        assert os.environ == before
    assert os.path.exists("ours.db")


@pytest.mark.parametrize(("name", "line"), [(".env", "PERDURE_URL={}"), ("perdure.toml", "url = '{}'")])
def test_an_older_encoding_is_read_unless_a_value_would_be_a_guess(name, line):
    url = "postgresql://db/вежливый помощник отвечает на каждый вопрос коротко и по существу"
    write(name, line.format(url), "cp1251")
    assert load().url == url
    write(name, "# şifre\n" + line.format("memory://"), "cp1254")
    assert load().url == "memory://"
    write(name, line.format("postgresql://me:şifre@db"), "cp1254")
    with pytest.raises(ConfigError, match="as UTF-8"):
        load()


async def test_connect_warns_of_an_env_file_that_it_cannot_read(caplog):
    os.symlink(".env", ".env")
    async with perdure.connect("memory://"):
        assert ".env cannot be read" in caplog.text


@pytest.mark.slow
def test_the_command_line_refuses_any_broken_line():
    write(".env", "A=1\nD: secret")
    done = subprocess.run([sys.executable, "-m", "perdure", "runs"], capture_output=True, text=True)
    assert done.returncode == 2 and ".env, line 2, cannot be read" in done.stderr


@pytest.mark.slow
def test_an_env_file_with_accents_loads_under_an_ascii_locale():
    write(".env", "GREETING=caf\u00e9")
    code = "import os, perdure.infrastructure.serving_factory as f; f.load(); print(os.environb[b'GREETING'])"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "b'caf\\xc3\\xa9'\n"


def test_defining_agents_does_not_import_the_settings_library():
    code = "from perdure import Agent; import sys; print({'pydantic_settings', 'dotenv'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_what_only_looks_like_a_backend_is_refused_by_name():
    with closing(sqlite3.connect(":memory:")) as connection:
        for wrong, says in [(connection, "Connection, which is no Backend"), (type(connection), "the class")]:
            with pytest.raises(perdure.ConfigError, match=says):
                async with perdure.connect(wrong):
                    pass


async def test_a_url_from_an_unset_variable_does_not_fall_back_to_sqlite():
    write(".env", "PERDURE_URL=${NO_SUCH_DATABASE}")
    with pytest.raises(perdure.ConfigError, match="NO_SUCH_DATABASE, which is unset"):
        async with perdure.connect(worker=False):
            pass
