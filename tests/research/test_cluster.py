"""A real Dask scheduler and two worker processes, all on 127.0.0.1."""

import os
import signal
from dataclasses import replace

import distributed
import numpy as np

import perdure
from research.samples import blob_dataset


def test_a_sweep_survives_a_killed_worker_and_gets_the_local_figures(tmp_path):
    experiment = perdure.Experiment("permuted", tasks=4, data=blob_dataset(rows=400), seeds=2)
    experiment = replace(experiment, methods=["naive", "er", "ewc"], hidden=8)
    cluster = distributed.LocalCluster(
        host="127.0.0.1", dashboard_address="127.0.0.1:0", n_workers=2, threads_per_worker=1
    )
    with cluster, distributed.Client(cluster) as client:
        killed = []

        def kill_a_busy_worker(activity, done, total):
            busy = [address for address, tasks in client.processing().items() if tasks]
            if done and busy and not killed:
                nannies = {nanny.worker_address: nanny for nanny in cluster.workers.values()}
                killed.append(nannies[busy[0]].pid)
                os.kill(killed[0], signal.SIGKILL)

        address = cluster.scheduler_address
        remote = perdure.run(experiment, tmp_path, scheduler=address, progress=kill_a_busy_worker)
    assert killed
    for there, here in zip(remote, perdure.run(experiment, jobs=1), strict=True):
        assert there.settings == here.settings
        np.testing.assert_array_equal(there.accuracy, here.accuracy)
