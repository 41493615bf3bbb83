"""Philox4x32-10 from the paper, in numpy. Shares no code with ours."""

import numpy as np

LOW = np.uint64(0xFFFFFFFF)


def block(counter, key):
    x = [np.asarray(word, np.uint64) for word in counter]
    for round in range(10):
        k0, k1 = (key[0] + round * 0x9E3779B9) % 2**32, (key[1] + round * 0xBB67AE85) % 2**32
        a, b = np.uint64(0xD2511F53) * x[0], np.uint64(0xCD9E8D57) * x[2]
        high_a, high_b = a >> np.uint64(32), b >> np.uint64(32)
        x = [high_b ^ x[1] ^ np.uint64(k0), b & LOW, high_a ^ x[3] ^ np.uint64(k1), a & LOW]
    return x


def words(seed, parameter_id, step, count):
    quads = np.arange(-(-count // 4), dtype=np.uint64)
    counter = [quads, 0 * quads, 0 * quads + np.uint64(step), 0 * quads + np.uint64(parameter_id)]
    return np.stack(block(counter, (seed % 2**32, seed >> 32)), 1).ravel()[:count].astype(np.int64)
