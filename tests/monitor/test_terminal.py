import io

import streamflow as sf
from streamflow.monitor.terminal import Screen
from tests.monitor.watching import same, sleep


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_each_picture_in_place_of_the_last_and_cut_to_fit(monkeypatch):
    monkeypatch.setenv("COLUMNS", "6")
    monkeypatch.setenv("LINES", "3")
    screen = Screen(terminal := Terminal())
    screen.show("scrolls\none\nand a long one")
    screen.show("two")
    screen.clear()
    assert terminal.getvalue() == "one\nand a\n\x1b[2F\x1b[Jtwo\n\x1b[1F\x1b[J"


def test_a_log_gets_one_picture_after_another_and_no_escapes():
    screen = Screen(log := io.StringIO())
    screen.show("one\x1b[2J")
    screen.show("two")
    screen.clear()
    assert log.getvalue() == "one\\x1b[2J\n\ntwo\n\n"


def test_the_table_has_a_line_for_each_stage_whatever_its_name():
    pipeline = (sf.source(range(5)) | sf.map(sleep, 1, name="slow") | sf.map(same, name="a\nb\x1b")).named("train")
    list(pipeline)
    title, *table = str(pipeline.stats()).splitlines()[:5]
    assert title.startswith("train: 5 items in ")
    assert [line.split()[0] for line in table] == ["stage", "source", "slow", "a\\nb\\x1b"]
    assert len(set(map(len, table))) == 1
    assert table[2].split()[1:4] == ["thread", "x1", "5"]
