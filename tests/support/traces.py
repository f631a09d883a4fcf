import json


def read_trace(path):
    """Each track's slices. A viewer drops any that neither follow nor lie in the one before."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = {name: [] for name in names.values()}
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        tracks[names[event["tid"]]].append(event)
    for slices in tracks.values():
        ends = []
        for each in slices:
            start, length = round(each["ts"] * 1000), round(each["dur"] * 1000)
            ends = [end for end in ends if end > start]
            assert length >= 0
            assert all(start + length <= end for end in ends)
            ends.append(start + length)
    return tracks
