"""Three stations replay a heat wave into their own nodes, and an office watches. Run: python examples/weather.py"""

import csv
from collections import Counter
from itertools import groupby
from pathlib import Path

import p2node

HERE = Path(__file__).parent
HOUR_S = 2  # An hour of weather takes so many simulated seconds.
WINDOW_HOURS = 6

sim = p2node.Simulation(seed=1)
sim.add("office", rules=["chord.olg", HERE / "weather.olg"])
for name in "EWR", "JFK", "LGA":
    sim.add(name, join="office")
sim.run(30)
stations = {name: sim.connect(name, autocommit=True) for name in ("EWR", "JFK", "LGA")}

office = sim.connect("office", autocommit=True)
office.execute(f"""CREATE TABLE readings (station TEXT, at REAL, fahrenheit REAL)
                   LOCAL WITH (ttl = {WINDOW_HOURS * HOUR_S}, ttl_column = 'at')""")
watch = office.watch("SELECT avg(fahrenheit), count(*) FROM readings")
result = Counter()
alerts = sim.watch("alert")
sim.send("alertFrom", "office", 98)

start = sim.now
readings = csv.DictReader((HERE / "weather.csv").read_text().splitlines())
for hour, (time, group) in enumerate(groupby(readings, lambda reading: reading["time_hour"])):
    at = start + hour * HOUR_S
    for reading in group:
        row = reading["origin"], at, float(reading["temp"])
        stations[reading["origin"]].execute("INSERT INTO readings VALUES (?, ?, ?)", row)

    sim.run(at + HOUR_S - 0.3 - sim.now)  # Meanwhile, the oldest hour leaves the window.
    while changes := watch.poll(0.01):
        for diff, row in changes:
            result[row] += diff
    [(average, count)] = result = +result  # The plus drops the rows that have left.

    if hour % 12 == 11:
        print(f"{time}  average {average:.1f} F over {count} readings")
    for kind, station in sorted((seen.kind, seen.fields[1]) for seen in alerts):
        print(f"{time}  {'heat alert' if kind == 'insert' else 'all clear'} at {station}")
    alerts.clear()
    sim.run(max(at + HOUR_S - sim.now, 0))
