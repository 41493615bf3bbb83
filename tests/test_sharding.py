from harness import ROOT, python


def test_two_ranks_with_uneven_and_empty_shards_match_one():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = ROOT / "tests/sharded_ranks.py"
    python(*launch, *rendezvous, script, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
