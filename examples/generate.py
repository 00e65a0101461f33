"""Write the example CSV files. All of their data is synthetic."""

import csv
from pathlib import Path

import numpy as np


def generate_houses(rng, row_count=400):
    """Return house prices that depend on area, rooms, age, distance and district. `door_number` is irrelevant."""
    area, age = rng.lognormal(4.6, 0.35, row_count).round(), rng.integers(0, 90, row_count)
    rooms = np.maximum(area / 28 + rng.normal(0, 0.6, row_count), 1).round().astype(int)
    distance, district = rng.gamma(2, 3, row_count).round(1), rng.choice(["harbour", "hills", "old town"], row_count)
    district_factor = np.select([district == "harbour", district == "old town"], [1.2, 1.1], 1.0)
    median_price = area * district_factor * (1.8 + 1.6 * np.exp(-distance / 6)) * (1 - 0.003 * age) + 6 * rooms
    return {
        "area": area.astype(int),
        "rooms": rooms,
        "age": age,
        "distance": distance,
        "district": district,
        "door_number": rng.integers(1, 200, row_count),
        "price": (median_price * rng.lognormal(0, 0.06, row_count)).round(1),
    }


def generate_wave(rng, row_count=300):
    """Return one feature `x` and a nonlinear target `y`, whose noise standard deviation increases with `x`."""
    x = np.sort(rng.uniform(0, 10, row_count))
    return {"x": x.round(3), "y": (np.sin(x) + 0.2 * x + rng.normal(0, 0.05 + 0.05 * x)).round(3)}


def generate_visits(rng, day_count=1096):
    """Return a daily time series with weekly and yearly seasonality, a linear trend and AR(1) noise."""
    day_indices, autoregressive_noise = np.arange(day_count), np.zeros(day_count)
    for day in range(1, day_count):
        autoregressive_noise[day] = 0.85 * autoregressive_noise[day - 1] + rng.normal(0, 12)
    trend = 400 + 0.08 * day_indices
    yearly_effect = 50 * np.sin(2 * np.pi * (day_indices - 80) / 365.25)
    weekly_effect = np.array([20, 35, 40, 30, 10, -60, -75])[day_indices % 7]
    visits = trend + yearly_effect + weekly_effect + autoregressive_noise + rng.normal(0, 8, day_count)
    dates = np.datetime64("2022-01-03") + day_indices.astype("timedelta64[D]")
    return {"date": dates, "visits": visits.round().astype(int)}


if __name__ == "__main__":
    for name, generate_columns in {"houses": generate_houses, "wave": generate_wave, "visits": generate_visits}.items():
        columns = generate_columns(np.random.default_rng(0))
        with Path(__file__).with_name(f"{name}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
