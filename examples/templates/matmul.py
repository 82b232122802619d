"""A matmul scheduled by hand, with its tile sizes left to the tuner.

tilewright tune examples/templates/matmul.py:workload --space examples/templates/matmul.py:template
"""

import tilewright as tw


def workload(m=512, n=512, k=512):
    A, B = tw.placeholder((m, k), name="A"), tw.placeholder((k, n), name="B")
    r = tw.reduce_axis(k, name="k")
    C = tw.compute((m, n), lambda i, j: tw.sum(A[i, r] * B[r, j], axis=r), name="C")
    return tw.Workload([A, B], [C], name=f"matmul_{m}x{n}x{k}")


def template(sch, cfg):
    C = sch.get_block("C")
    i, j, k = sch.get_loops(C)

    # The register tile is `rows` by `columns`. Neither has to divide its extent.
    cfg.define_split("rows", i, "candidate", candidate=[[-1, rows] for rows in (6, 3, 4, 5, 8, 12)])
    cfg.define_split("columns", j, "candidate", candidate=[[-1, columns] for columns in (16, 24, 32, 48, 64)])
    cfg.define_split("depth", k, "power2", num_outputs=3, filter=lambda e: e.size[1] >= 32 and e.size[2] <= 4)
    if cfg.is_fallback:
        cfg.fallback_split("depth", [-1, 128, 4])
    if cfg["rows"].size[1] * cfg["columns"].size[1] > 30 * 16:
        cfg.raise_error("the tile does not fit in the registers of any CPU")

    i_outer, i_inner = cfg["rows"].apply(sch, C, i)
    j_outer, j_inner = cfg["columns"].apply(sch, C, j)
    k_block, k_outer, k_inner = cfg["depth"].apply(sch, C, k)
    sch.reorder(j_outer, k_block, i_outer, k_outer, k_inner, i_inner, j_inner)
    sch.parallel(j_outer)
    sch.unroll(k_inner)
    sch.unroll(i_inner)
    sch.vectorize(j_inner)

    # Each panel of B is copied once, in the order in which the tile reads it, and then serves every row of A.
    panel = sch.cache_read(C, "B", pack=True)
    sch.compute_at(panel, k_block)
    sch.vectorize(sch.get_loops(panel)[-1])
