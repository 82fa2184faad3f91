"""Ctrl-C at every place where it can arrive."""

import sys
from itertools import count


def interrupted_at_each_line(start, work, file, stride=1):
    """Yields a new ``start()`` after ``work`` on it was interrupted, at each line of the file in turn."""
    for line in count(0, stride):
        subject, countdown = start(), count(line, -1)

        def trace(frame, event, argument, countdown=countdown):
            if event == "line" and next(countdown) == 0:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(file) else None

        sys.settrace(trace)
        try:
            work(subject)
        except KeyboardInterrupt:
            pass
        else:
            assert line > 0, "nothing was interrupted"
            return
        finally:
            sys.settrace(None)
        yield subject
