import os
import sys

import pytest

from rollcluster.app.conf import Conf
from rollcluster.config.cpus import usable_cpus
from rollcluster.config.fields import fields
from rollcluster.config.load import load
from rollcluster.config.options import check
from rollcluster.errors import ConfigError


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings(toml=None, env=None, **given):
        if toml is not None:
            (tmp_path / "rollcluster.toml").write_bytes(toml.encode())
        return load(check(given, "given"), env or {})[0]

    return settings


def test_precedence_runs_from_keywords_down_to_conventions(settings):
    env = {"WEB_CONCURRENCY": "2"}
    assert settings(env=env).workers == 2
    toml = "workers = 3\n[production]\nworkers = 4"
    assert settings(toml, env).workers == 3
    assert settings(toml, env, profile="production").workers == 4
    env |= {"ROLLCLUSTER_PROFILE": "production", "ROLLCLUSTER_WORKERS": "5"}
    assert settings(toml, env).workers == 5
    assert settings(toml, env, workers=6).workers == 6


def test_bind_host_and_port(settings):
    assert settings().bind == ("127.0.0.1:8000",)
    assert settings(env={"PORT": "5000"}).bind == ("0.0.0.0:5000",)
    assert settings(env={"PORT": "5000"}, bind="unix:a").bind == ("unix:a",)
    assert settings(env={"PORT": "5000"}, host="::1").bind == ("[::1]:5000",)
    assert settings(env={"PORT": "5000"}, port=9000).bind == ("127.0.0.1:9000",)
    assert settings("bind = ['a:1', 'b:2']").bind == ("a:1", "b:2")
    assert settings("bind = 'a:1'", port=2).bind == ("127.0.0.1:2",)


def test_what_kubernetes_says_of_a_service_is_no_setting(settings):
    links = {
        "ROLLCLUSTER_PORT": "tcp://10.0.0.1:80",
        "ROLLCLUSTER_SERVICE_HOST": "10.0.0.1",
        "ROLLCLUSTER_SERVICE_PORT": "80",
        "ROLLCLUSTER_SERVICE_PORT_HTTP": "80",
        "ROLLCLUSTER_PORT_80_TCP": "tcp://10.0.0.1:80",
        "ROLLCLUSTER_PORT_80_TCP_ADDR": "10.0.0.1",
        "ROLLCLUSTER_HEALTH_PORT": "tcp://10.0.0.2:80",
    }
    assert settings(env=links) == settings()


def test_the_real_environment_wins_within_an_env_files_values_too(settings, tmp_path):
    lines = "HOST=localhost\nDB=shop\nURL=db://${HOST}/${DB}${END:-?}\n"
    (tmp_path / ".env").write_text(lines + "ROLLCLUSTER_SECRET=" + "s" * 16)
    given = {"env_file": ".env", "cluster": ("hub",)}
    assert load(given, {"HOST": "prod"}).variables["URL"] == "db://prod/shop?"


def test_setproctitle_does_not_lose_the_environment_of_the_launch(site):
    code = (
        "import os, setproctitle; os.environ['LATER'] = '1'; setproctitle.setproctitle('shop'); "
        "from rollcluster.config.invocation import environ_at_launch as at_launch; "
        "print(at_launch().get('FIRST'), at_launch().get('LATER'))"
    )
    assert site.execute(sys.executable, "-c", code, env={"FIRST": "a"}).stdout == "a None\n"


def test_a_file_as_windows_saves_it_reads_the_same(settings, tmp_path):
    clean = settings("max_memory = '1.5GB'\nlog_level = 'debug'\n")
    assert settings("\ufeff\r\nMax-Memory = '1.5 gb'\r\n\r\nLOG_LEVEL = 'Debug'\r\n") == clean
    assert clean.max_memory == 1536 * 2**20
    (tmp_path / ".env").write_bytes(
        "\ufeffA=1\r\n\r\nexport ROLLCLUSTER_THREADS = '4'\r\nB=2".encode()
    )
    found, added = load({"env_file": ".env"}, {"B": "real"})[:2]
    assert (found.threads, added) == (4, {"A": "1", "ROLLCLUSTER_THREADS": "4"})


@pytest.mark.parametrize(
    ("toml", "env", "message"),
    [
        ("wokers = 2", {}, r"'wokers' \(in rollcluster.toml\): did you mean 'workers'"),
        ("[production]\ntimeout = 'soon'", {}, r"timeout cannot be 'soon' \(\[production\] in"),
        ("workers = true", {}, "workers cannot be True"),
        ("a = 1\nb =", {}, "not valid TOML.*(line 2|end of document)"),
        ("a = " + "[" * 5000, {}, "not valid TOML"),
        ("#" * 2**21, {}, "larger than 1 MB"),
        ("workers = 1\nWORKERS = 2", {}, "given twice"),
        ("token = 'secret'", {}, r"^token \(in rollcluster.toml\): it takes 8 or more"),
        ("forwarded_allow_ips = 'proxy'", {}, "give addresses"),
        ("", {"ROLLCLUSTER_WORKER": "2"}, "ROLLCLUSTER_WORKER.*did you mean 'workers'"),
        ("", {"PORT": "http"}, "from PORT"),
        ("", {"ROLLCLUSTER_CONFIG": "other.toml"}, "other.toml does not exist"),
    ],
    ids=range(12),
)
def test_bad_settings_are_refused_with_their_place(settings, toml, env, message):
    with pytest.raises(ConfigError, match=message):
        settings(toml, env)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A=1\n\n\nnot a line\n", "line 4"),
        (b"A='open\n", "line 1"),
        ("A=1".encode("utf-16"), "UTF-8"),
        (b"A=1\n" + b"A=${A}${A}\n" * 60, "gives over 1 MB"),
    ],
)
def test_a_bad_env_file_is_refused(settings, tmp_path, content, message):
    (tmp_path / ".env").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        settings(env_file=".env")


def test_conf_merges_profiles_and_is_read_only(settings):
    toml = (
        "[conf]\nhosts = ['a']\ndb = {host = 'dev', port = 1}\n[production.conf.db]\nhost = 'live'"
    )
    conf = Conf(settings(toml, profile="production").conf)
    assert (conf.db.host, conf["db"]["port"], conf.hosts) == ("live", 1, ("a",))
    with pytest.raises(TypeError):
        conf["db"]["port"] = 2
    with pytest.raises(AttributeError):
        conf.hosts = []
    with pytest.raises(AttributeError, match=r"add it under \[conf\]"):
        _ = conf.missing


def test_every_default_is_a_valid_value():
    for field in fields().values():
        if field.default is not None:
            assert field.convert(field.default, "default") == field.default


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("quota", "expected"), [(50_000, 1), (200_000, 2), (250_000, 3), (None, 8)]
)
def test_a_cgroup_quota_limits_the_cpus(tmp_path, monkeypatch, version, quota, expected):
    files = {
        1: {
            "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/pod/app",
            "sys/fs/cgroup/cpu/pod/cpu.cfs_quota_us": str(quota or -1),
            "sys/fs/cgroup/cpu/pod/cpu.cfs_period_us": "100000",
        },
        2: {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/cpu.max": f"{quota or 'max'} 100000",
        },
    }
    for name, text in files[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cpus(tmp_path) == expected
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert usable_cpus(tmp_path) == min(expected, 2)
