"""More workers than cards: who sits where, and whose fault a failure is."""

import secrets
import threading
from contextlib import closing

import pytest
from fake_target import Card, at_calls, crash, leak, out_of_memory, raising, wrong

from gradfuzz.run.busy import BusyTime
from gradfuzz.run.card_locks import CardLocks
from gradfuzz.run.seats import Seat, workers_for
from gradfuzz.run.settings import Settings
from gradfuzz.targets.spec import TargetInfo, TargetSpec

GB = 2**30
device_error = raising("RuntimeError: the device has stopped")


@pytest.fixture
def card():
    return Card(seat=Seat(0, 2, place=0, peers=2, run=secrets.token_hex(8)))


@pytest.fixture
def neighbour(card):
    folder = card.seat.meeting_place(TargetInfo("cuda:0", False))
    with closing(CardLocks(folder, 1, 2, lambda: None)) as handle:
        yield handle
    assert not folder.exists()


@pytest.mark.parametrize(
    ("failure", "incident", "status"),
    [
        (device_error, "fault", 0),
        (device_error, "crash", 0),
        (crash, "fault", 0),
        (out_of_memory, "memory", 0),
        # Nobody else answers for these, so they stand.
        (device_error, None, 1),
        (device_error, "memory", 1),
        (crash, "crash", 1),
        (wrong, "fault", 1),
        # No case is to blame, and yet some op may leak.
        (out_of_memory, None, 3),
    ],
)
def test_a_failure_that_passes_alone_is_cleared_only_by_a_neighbours_incident(
    tmp_path, card, neighbour, failure, incident, status
):
    def beside_the_incident(*arguments):
        if incident:
            neighbour.announce(incident)
        return failure(*arguments)

    card.faults["relu"] = at_calls({4}, beside_the_incident)
    got, summary = card.run(tmp_path, "relu", target="cuda", cases=24)
    assert (got, len(summary.new_findings)) == (status, status == 1)
    assert any("passed when run alone" in note for note in summary.notes) == (status == 0)


def test_an_incident_from_before_the_last_good_case_clears_nothing(tmp_path, card, neighbour):
    neighbour.announce("fault")
    card.faults["relu"] = at_calls({4}, device_error)
    assert card.run(tmp_path, "relu", target="cuda", cases=24)[0] == 1


def test_a_crash_that_recurs_alone_is_a_finding_and_is_owned_up_to(tmp_path, card, neighbour):
    def both_crash(*arguments):
        neighbour.announce("fault")
        return crash(*arguments)

    card.faults["relu"] = both_crash
    status, summary = card.run(tmp_path, "relu", target="cuda", cases=8)
    assert (status, [f.kind for f in summary.new_findings]) == (1, ["crash"])
    assert "fault" in neighbour.incidents_since(0)


@pytest.mark.parametrize(("incident", "kinds"), [("fault", ["crash"]), (None, ["crash", "error"])])
def test_a_crash_alone_takes_the_place_of_no_error_that_is_unaccounted_for(
    tmp_path, card, neighbour, incident, kinds
):
    def beside_the_incident(*arguments):
        if incident:
            neighbour.announce(incident)
        return device_error(*arguments)

    failures = iter([beside_the_incident])
    card.faults["relu"] = lambda *arguments: next(failures, crash)(*arguments)
    summary = card.run(tmp_path, "relu", target="cuda", cases=8)[1]
    assert sorted(finding.kind for finding in summary.new_findings) == kinds


def test_a_leak_is_still_traced_to_its_op(tmp_path, card, neighbour):
    card.faults["relu"] = leak
    status, summary = card.run(tmp_path, "relu", target="cuda", cases=40)
    assert (status, [f.kind for f in summary.new_findings]) == (1, ["leak"])


def test_a_turn_alone_begins_once_the_neighbour_has_left_and_keeps_it_out(tmp_path):
    events, is_waiting, was_kept_out = [], threading.Event(), threading.Event()
    first = CardLocks(tmp_path / "card", 0, 2, is_waiting.set)
    second = CardLocks(tmp_path / "card", 1, 2, was_kept_out.set)

    def take_a_turn():
        with first.alone(lambda: None):
            was_kept_out.wait()
            events.append("alone")

    second.enter(lambda: events.append("left too soon"))
    thread = threading.Thread(target=take_a_turn, daemon=True)
    thread.start()
    is_waiting.wait()
    second.enter(lambda: events.append("left"))
    events.append("back")
    thread.join()
    assert events == ["left", "alone", "back"]


@pytest.mark.parametrize(
    ("name", "peers", "cards", "sharers"),
    [
        ("npu", 3, ["npu:0", "npu:1", "npu:2"], [1, 1, 1]),
        ("npu:2", 5, ["npu:2", "npu:3", "npu:2", "npu:3", "npu:2"], [3, 2, 3, 2, 3]),
        ("cpu", 2, ["cpu", "cpu"], [1, 1]),
    ],
)
def test_workers_go_round_the_cards(name, peers, cards, sharers):
    spec, info = TargetSpec(name), TargetInfo(name, False, devices=4)
    assert [spec.on_card(place).among(4).name for place in range(peers)] == cards
    assert [Seat(place=p, peers=peers).sharers(spec, info) for p in range(peers)] == sharers


@pytest.mark.parametrize(
    ("cores", "memory", "cards", "workers"),
    [
        (192, 1500 * GB, 8, 32),
        (40, 1500 * GB, 8, 16),
        (192, 20 * GB, 8, 6),
        (192, 1500 * GB, None, 96),
        (1, GB, 8, 1),
    ],
)
def test_auto_goes_by_cores_cards_and_memory(cores, memory, cards, workers):
    assert workers_for(cores, memory, cards) == workers


def test_auto_heeds_the_usable_cores_and_the_visible_cards(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setattr("gradfuzz.run.seats.available_bytes", lambda: 500 * GB)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    assert Settings.parse({"target": "npu", "workers": "auto"}).workers == 8
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    assert Settings.parse({"target": "npu", "workers": "auto"}).workers == 4


def test_workers_that_overlap_on_a_card_count_once():
    busy = BusyTime()
    busy.note("first", [(100, 104)])
    busy.note("first", [(102, 106)])
    busy.note("second", [(100, 102)])
    assert busy.share_of(10) == 0.4


# A crash in glu takes the card down with it, for every process that was on it then.
CARD_GOES_DOWN = """
    crashes = os.path.getsize("crashes") if os.path.exists("crashes") else 0
    if state.setdefault("crashes", crashes) != crashes:
        raise RuntimeError("the card was reset")
    if func is aten.glu.default:
        with open("crashes", "a") as file:
            file.write(".")
        os.abort()
"""


def test_two_workers_on_one_card_blame_only_the_op_that_brings_it_down(here):
    here.plant(CARD_GOES_DOWN)
    done = here.gradfuzz(
        "run --ops glu,relu --properties gradients --cases 12 --seed 1 --max-elements 8 "
        "--workers 2 --preload fault.py",
        ASCEND_RT_VISIBLE_DEVICES="0",
    )
    assert (done.status, done.summary["target"]["name"]) == (1, "emulator:0")
    assert [(finding["op"], finding["kind"]) for finding in done.new] == [("glu", "crash")]
    assert 0 < done.summary["busy"] <= 1
    assert "target busy" in done.output
