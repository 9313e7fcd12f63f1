import pytest

from notebookflow.cli.settings import settle
from notebookflow.errors import InvalidInput


def test_flags_beat_the_environment_and_the_file(tmp_path, monkeypatch):
    config = tmp_path / "flow.toml"
    config.write_text('port = 1\nhost = "localhost"\njournals = "kept"\nfresh = true\ntoken = "filed"')
    monkeypatch.setenv("NOTEBOOKFLOW_TOKEN", "sesame")
    settings = settle(config, port=0, host=None, resume_from="latest")
    assert (settings.port, settings.host, settings.fresh, settings.token) == (0, "localhost", False, "sesame")
    assert settings.journals == str(tmp_path / "kept")
    assert "sesame" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "unknown key 'prot'. Did you mean 'port'"),
        ('port = "80"', "bad value for 'port'"),
        ("port = true", "bad value for 'port'"),
        ('token = ["sesame"]', "bad value for 'token'"),
        ("token = sesame", "not valid TOML"),
        ('fresh = true\nresume_from = "latest"', "--resume-from and --fresh cannot"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, text, message):
    (config := tmp_path / "flow.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message) as refused:
        settle(config)
    assert "sesame" not in str(refused.value)
