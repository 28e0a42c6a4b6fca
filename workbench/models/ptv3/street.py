"""The default frame: a 64-beam lidar's scan of a street made of boxes."""

import numpy as np

SENSOR = np.array([0.0, 0.0, 1.9])
REACH = 80.0  # metres


def _scene(rng: np.random.Generator) -> list[tuple[float, ...]]:
    """Boxes as x, y and z of the base's centre, length, width, height and reflectance. The road is at z = 0."""
    boxes: list[tuple[float, ...]] = [(0, 0, -1, 400, 400, 1, 0.08)]
    for side in (-1, 1):
        boxes.append((0, side * 6.6, 0, 400, 2.4, 0.15, 0.2))  # pavement
        for x in range(-66, 67, 12):
            boxes.append((x, side * rng.uniform(11.3, 13), 0, rng.uniform(8, 11), 8, rng.uniform(5, 12), 0.35))
            boxes.append((x + 3 * side, side * 5.8, 0, 0.2, 0.2, 6, 0.6))  # lamp post
            boxes.append((x + rng.uniform(-5, 5), side * 6.7, 0.15, 0.5, 0.5, 1.7, 0.25))  # pedestrian
            parked = x + rng.uniform(-3, 3)
            boxes += [(parked, side * 4.2, 0.25, 4.4, 1.8, 0.7, 0.7), (parked, side * 4.2, 0.95, 2.4, 1.6, 0.55, 0.1)]
    return [*boxes, (19, -1.6, 0.4, 8, 2.4, 2.9, 0.8)]  # a truck ahead


def scan() -> np.ndarray:
    """float32 [points, 4], always the same."""
    rng = np.random.default_rng(0)
    up, around = (
        a.ravel() for a in np.meshgrid(np.radians(np.linspace(-25, 22, 64)), np.radians(np.arange(0.2, 360, 0.4)))
    )
    rays = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)])
    distance, reflectance = np.full(len(up), np.inf), np.zeros(len(up))
    for x, y, z, length, width, height, shade in _scene(rng):
        corners = np.array([[x - length / 2, y - width / 2, z], [x + length / 2, y + width / 2, z + height]])
        crossings = (corners - SENSOR)[:, :, None] / rays
        enter, leave = crossings.min(axis=0).max(axis=0), crossings.max(axis=0).min(axis=0)
        hit = (enter > 0) & (enter < leave) & (enter < distance)
        distance[hit], reflectance[hit] = enter[hit], shade
    seen = distance < REACH
    xyz = SENSOR + (rays[:, seen] * rng.normal(distance[seen], 0.015)).T
    return np.column_stack([xyz, rng.normal(reflectance[seen], 0.03).clip(0, 1)]).astype(np.float32)
