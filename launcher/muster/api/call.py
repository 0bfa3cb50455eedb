"""The script that each rank of `muster.launch` runs. It needs cloudpickle, but not muster."""

import os
import pickle
import sys
import traceback
from types import ModuleType

import cloudpickle


def answer(*outcome: object) -> None:
    sys.audit("muster.done")  # a function that never imported torch must not be run again for the sake of that
    with open(os.environ["MUSTER_RESULT"], "wb") as file:
        cloudpickle.dump(outcome, file)


if __name__ == "__main__":
    with open(os.environ["MUSTER_CALL"], "rb") as file:
        sys.path[:1] = pickle.load(file)  # where the caller's own modules are
        function, args, kwargs, definitions = pickle.load(file)
    # Plain pickle, which torch.save and DataLoader use, looks for the caller's classes in __main__.
    # `this` keeps our own module alive.
    this, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    vars(sys.modules["__main__"]).update((each.__qualname__, each) for each in definitions)
    try:
        answer(function(*args, **kwargs), None)
    except Exception as error:
        text = "".join(traceback.format_exception(None, error, error.__traceback__ and error.__traceback__.tb_next))
        try:
            answer(cloudpickle.dumps(error), text)
        except Exception:  # an exception that holds a lock or a socket
            answer(b"", text)
        raise
