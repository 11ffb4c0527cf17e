"""Runs an export through TensorFlow's C API, the loader that TF Serving is built on. It imports no TensorFlow.

python c_consumer.py LIBRARY EXPORT JOBS: a pickle of (input tensor's name, output's name, batch), replaced by results.
"""

import ctypes
import pickle
import sys
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

FLOAT, STRING, STRING_SIZE = 1, 7, 24


class Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def call(name, *arguments, returns=c_void_p):
    function = getattr(library, f"TF_{name}")
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def checked(name, *arguments):
    status = call("NewStatus")
    result = call(name, *arguments, status)
    assert call("GetCode", status, returns=c_int) == 0, call("Message", status, returns=c_char_p)
    return result


def port(name):
    operation, index = name.split(":")
    return byref(Port(call("GraphOperationByName", graph, operation.encode()), int(index)))


def tensor(batch):
    floats = isinstance(batch, np.ndarray)
    kind, shape, size = (
        (FLOAT, batch.shape, batch.nbytes) if floats else (STRING, [len(batch)], STRING_SIZE * len(batch))
    )
    made = call("AllocateTensor", kind, (c_int64 * len(shape))(*shape), len(shape), c_size_t(size))
    memory = call("TensorData", made).value
    if floats:
        ctypes.memmove(memory, batch.tobytes(), size)
    for number, data in enumerate([] if floats else batch):
        call("StringInit", c_void_p(memory + STRING_SIZE * number))
        call("StringCopy", c_void_p(memory + STRING_SIZE * number), data, c_size_t(len(data)))
    return made


def run(source, target, batch):
    out = c_void_p()
    checked(
        "SessionRun", session, None, port(source), byref(tensor(batch)), 1, port(target), byref(out), 1, None, 0, None
    )
    data = ctypes.string_at(call("TensorData", out), call("TensorByteSize", out, returns=c_size_t))
    return np.frombuffer(data, np.float32).reshape(len(batch), -1)


if __name__ == "__main__":
    library, jobs = ctypes.CDLL(sys.argv[1]), Path(sys.argv[3])
    graph, tags = call("NewGraph"), (c_char_p * 1)(b"serve")
    session = checked(
        "LoadSessionFromSavedModel", call("NewSessionOptions"), None, sys.argv[2].encode(), tags, 1, graph, None
    )
    jobs.write_bytes(pickle.dumps([run(*job) for job in pickle.loads(jobs.read_bytes())]))
