"""Writes the simulated files that the README uses: python examples/make_demo_data.py [FOLDER]"""

import csv
import sys
from pathlib import Path

import numpy as np

REQUESTS = {
    "billing": ("I was charged twice", "my invoice is wrong", "I need a refund", "the price went up"),
    "delivery": (
        "my parcel is late",
        "the box arrived damaged",
        "the tracking link fails",
        "nothing has arrived",
    ),
    "login": ("I forgot my password", "my account is locked", "the code never comes", "I cannot sign in"),
}
OPENINGS = ("Hello,", "Hi there,", "Please help:", "Urgent:", "Sorry, but", "Good morning,")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")

folder, rng = Path(sys.argv[1] if sys.argv[1:] else "demo"), np.random.default_rng(0)
folder.mkdir(exist_ok=True)


def write(name: str, rows: list[dict]) -> None:
    with open(folder / name, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def loans(count: int, default_rate: float, labelled: bool = True, **others: str) -> list[dict]:
    """The scores rank well, but are too high, as after training on balanced classes."""
    labels = 1 * (rng.random(count) < default_rate)
    scores = 1 / (1 + np.exp(-1.8 * (rng.normal(size=count) + 1.4 * labels - 0.7)))
    return [
        {**others, "score": f"{s:.5f}", "label": y if labelled else ""}
        for s, y in zip(scores, labels, strict=True)
    ]


def tickets(count: int) -> list[dict]:
    """Some tickets also mention another team's problem, so that they are ambiguous."""
    rows = []
    for team in rng.choice(list(REQUESTS), count):
        requests = [rng.choice(REQUESTS[team])]
        if rng.random() < 0.2:
            requests.insert(rng.integers(2), rng.choice(REQUESTS[rng.choice(list(REQUESTS))]))
        since = f"since {rng.choice(DAYS)}, order {rng.integers(10_000)}"
        rows.append({"text": f"{rng.choice(OPENINGS)} {' and '.join(requests)} ({since})", "label": team})
    return rows


write("scores.csv", loans(10_000, 0.2))
write("tomorrow.csv", [{"score": row["score"]} for row in loans(1000, 0.2)])
months = loans(4000, 0.2, date="2026-01-15") + loans(4000, 0.35, date="2026-02-15")
write("quarter.csv", months + loans(4000, 0.35, labelled=False, date="2026-03-15"))
write("tickets.csv", tickets(900))
write(
    "new_tickets.csv",
    [{"text": row["text"]} for row in tickets(20)] + [{"text": "What wine goes with fish?"}],
)
print(f"Wrote five files to {folder}.")
