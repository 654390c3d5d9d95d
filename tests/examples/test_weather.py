"""The example's output, against the same window worked out from its file."""

import csv
import runpy
from pathlib import Path
from statistics import mean

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_averages_and_alerts_follow_the_last_six_hours(capsys):
    readings = list(csv.reader((EXAMPLES / "weather.csv").read_text().splitlines()))[1:]
    times, expected, before = sorted({time for time, _, _ in readings}), [], set()
    for hour, now in enumerate(times):
        window = [(station, float(temp)) for time, station, temp in readings if times[max(hour - 5, 0)] <= time <= now]
        hot = {station for station, temp in window if temp >= 98}
        if hour % 12 == 11:
            expected.append(f"{now}  average {mean(temp for _, temp in window):.1f} F over {len(window)} readings")
        expected += [f"{now}  all clear at {station}" for station in sorted(before - hot)]
        expected += [f"{now}  heat alert at {station}" for station in sorted(hot - before)]
        before = hot
    runpy.run_path(str(EXAMPLES / "weather.py"))
    assert capsys.readouterr().out.splitlines() == expected
