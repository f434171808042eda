"""What `install` would write or refuse, for units whose files are all in a scratch directory."""

import os
import sys
import tomllib

import click
import pytest

from gpuledger.cli.commands.operator.daemons import DAEMONS
from gpuledger.cli.config_file import ConfigFile
from gpuledger.cli.install import plan, settings, takeover, units
from gpuledger.cli.install.files import File
from tests.support.systemd_host import CHECKOUT


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setattr(units.Unit, "path", property(lambda unit: tmp_path / unit.name))
    monkeypatch.setattr(units.Unit, "data_dir", property(lambda unit: tmp_path / unit.state))
    monkeypatch.setattr(plan, "CONFIG", tmp_path / "etc/gpuledger.toml")
    monkeypatch.chdir(tmp_path)

    def make(line, text=""):
        daemon, *words = line.split()
        unit = units.UNITS[daemon]._replace(env_file=tmp_path / "absent.env")
        config = ConfigFile(tmp_path / "gpuledger.toml", text, DAEMONS)
        return plan.for_unit(unit, config, settings.from_flags(daemon, words), is_joining=False)

    return make


def test_only_typed_flags_are_kept_and_paths_become_absolute(planned, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULEDGER_GRACE", "1s")
    (tmp_path / "cards.xml").touch()
    monkeypatch.setattr(plan.Fence, "everywhere", lambda name: [name])
    made = planned("up --no-jobs --fence a --fence=b --inventory cards.xml")
    assert tomllib.loads(made.config.text)["up"] == {
        "jobs": False,
        "fence": ["a", "b"],
        "inventory": str(tmp_path / "cards.xml"),
        "data-dir": str(tmp_path / "gpuledger"),
    }
    assert made.in_effect["grace"] == 30


def test_a_flag_changes_its_own_line_and_keeps_the_operators_comments(planned):
    text = '# ours\ndata-dir = "/d"\n[up]\nnode_timeout = "1m"  # slow link\ngrace = "5s"\n'
    assert planned("up --node-timeout 2m", text).config.text == text.replace("1m", "2m")


@pytest.mark.parametrize("text", ['up.grace = "5s"', 'up = {grace = "5s"}', '[up]\ngrace = "5s"'])
def test_a_table_is_added_to_however_it_was_written(planned, text):
    in_effect = planned("up --simulate 2", text).in_effect
    assert (in_effect["grace"], in_effect["simulate"]) == (5, 2)


def test_a_value_with_quotes_and_percent_signs_stays_text(planned):
    url = 'postgresql://a:%25"$b@db/name'
    made = planned(f"serve --database {url}")
    assert made.in_effect["database"] == url
    assert "db/name" not in made.unit.text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("up --simulate many", "--simulate: 'many' is not a valid integer"),
        ("serve --simulate 2", "No such option"),
        ("up --scheduler slurm --fence a", "nothing is enforced"),
        ("up --fence mistyped.slice", "there is no such cgroup"),
        ("serve --data-dir /srv/ledger", "sandbox"),
        ("agent --url http://ledger:7420", "this node has no token"),
    ],
)
def test_what_could_not_start_is_refused_beforehand(planned, line, cause):
    with pytest.raises(click.UsageError, match=cause):
        planned(line)


@pytest.mark.parametrize("daemon", ["serve", "agent"])
def test_a_copied_unit_is_taken_over_unless_an_edit_would_be_lost(daemon):
    unit = units.UNITS[daemon]
    copied = (CHECKOUT / "deploy" / unit.name).read_text()
    assert takeover.first_edit(unit, copied.replace("Start=", "Start=/opt/bin/")) is None
    edited = copied.replace(f"=gpuledger {daemon}\n", f"=gpuledger {daemon} --grace 1m\n")
    assert "--grace" in edited.splitlines()[takeover.first_edit(unit, edited) - 1]


@pytest.mark.parametrize("python", ["/a\nExecStartPre=/b", '/a"b', "/a$b"])
def test_a_path_that_systemd_would_misread_is_refused(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.raises(click.ClickException, match="systemd cannot run"):
        units.UNITS["up"].text()


def test_a_dry_run_shows_no_secret(tmp_path):
    text = (
        'database = "postgresql://a:hush@db/name?password=hush"\nnotify = ["slack://hush"]\n'
        'notify = [\n  "slack://hush",\n]\n'
    )
    shown = "\n".join(File(tmp_path / "new", text, 0o600).difference())
    assert ("db/name" in shown, "hush" in shown) == (True, False)


def test_a_masked_unit_is_neither_installed_nor_written(planned):
    units.UNITS["serve"].path.symlink_to(os.devnull)
    assert units.installed() == []
    with pytest.raises(click.ClickException, match="systemctl unmask"):
        planned("serve")


def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(click.ClickException, match="not a plain file"):
        File(tmp_path / "link", "", 0o644).write()
    assert (tmp_path / "pipe").is_fifo()


def test_a_directory_that_keeps_the_service_from_its_settings_is_refused(planned, tmp_path):
    (tmp_path / "etc").mkdir(0o700)
    planned("up")
    with pytest.raises(click.ClickException, match="could not reach"):
        planned("serve")
    (tmp_path / "etc").chmod(0o701)
    planned("serve")


@pytest.mark.parametrize(
    ("old", "new", "key", "value"),
    [
        ("up", "serve", "database", "postgresql://db/name"),
        ("serve", "up", "database", "postgresql://db/name"),
        ("serve", "up", "data-dir", "/srv/ledger"),
    ],
)
def test_a_change_of_daemon_does_not_leave_the_ledger_behind(planned, old, new, key, value):
    text = f'[{old}]\n{key} = "{value}"\n'
    with pytest.raises(click.ClickException, match=f"empty ledger.*Give --{key}"):
        planned(new, text)
    planned(f"{new} --{key} {value}", text)
    planned(new, planned(old).config.text)


def test_the_service_is_not_given_the_agents_journal(planned, tmp_path):
    text = f'[agent]\ntoken-file = "absent"\ndata-dir = "{tmp_path}/gpuledger"\n'
    with pytest.raises(click.ClickException, match="the agent's journal"):
        planned("serve", text)
    planned("serve", text.replace('/gpuledger"', '/gpuledger-agent"'))


@pytest.mark.parametrize(
    "line",
    [
        'notify=["slack://hush"]',
        '"notify"   = "slack://hush"',
        """database = "postgresql://a:it's hush@db/name\"""",
        """database = "postgresql://db/name?password=it's-hush\"""",
    ],
)
def test_a_dry_run_shows_no_secret_however_it_is_written(tmp_path, line):
    (shown,) = File(tmp_path / "new", line, 0o600).difference()
    assert ("***" in shown, "hush" in shown) == (True, False)
