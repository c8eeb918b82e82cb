"""Scaling a time that was measured on part of a job."""


def extrapolate_seconds(timings, size):
    """Return the seconds for `size`, on the line through the last two of `timings`, which are (size, seconds)."""
    last_size, last_seconds = timings[-1]
    if last_size == size:
        return last_seconds
    previous_size, previous_seconds = timings[-2]
    return last_seconds + max(last_seconds - previous_seconds, 0) / (last_size - previous_size) * (size - last_size)
