from preflight.host import memory, settings


def test_only_listed_settings_are_recorded_and_secret_names_are_masked(tmp_path):
    environ = {"NCCL_ALGO": "Ring", "NCCL_IB_PKEY": "1", "TORCH_HUB_TOKEN": "abc", "HF_TOKEN": "abc", "PATH": "/bin"}
    found = settings.effective({**environ, "HOME": str(tmp_path)}, "2.30.7")
    assert {name: found.get(name) for name in environ} == {
        "NCCL_ALGO": "Ring",
        "NCCL_IB_PKEY": "1",
        "TORCH_HUB_TOKEN": "***",
        "HF_TOKEN": None,
        "PATH": None,
    }


def test_nccls_config_file_counts_below_the_environment(tmp_path):
    conf = tmp_path / "site.conf"
    conf.write_text("#NCCL_A=1\nNCCL_B=first\nNCCL_B=second\nNCCL_C=file\nexport NCCL_D=1\n")
    environ = {"NCCL_CONF_FILE": str(conf), "NCCL_C": "env"}
    found = settings.effective(environ, "2.28.9")
    assert [found.get(f"NCCL_{letter}") for letter in "ABCD"] == [None, "first", "env", None]
    assert "NCCL_B" not in settings.effective(environ, "2.21.5")  # it has no NCCL_CONF_FILE yet


def test_secrets_are_scrubbed_at_any_depth_and_short_values_are_left():
    scrub = settings.Scrubber(
        {"AWS_SECRET_ACCESS_KEY": "s3cr3t/key", "TOKENIZERS_PARALLELISM": "false", "USER": "someone"}
    )
    event = {"error": "denied: s3cr3t/key", "stack": ["false someone https://me:pw@host/x"], "n": 1}
    assert scrub(event) == {"error": "denied: ***", "stack": ["false someone https://***@host/x"], "n": 1}


def test_a_cgroups_limit_bounds_the_available_memory(tmp_path):
    """A handmade cgroup v2 tree: the job's limit is above the task's own group."""
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / "job/task/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("1000\n")
    (tmp_path / "job/memory.stat").write_text("anon 300\nfile 650\n")
    (tmp_path / "membership").write_text("0::/job/task\n")
    assert memory.available_memory(tmp_path, tmp_path / "membership") == 700
    assert memory.available_memory(tmp_path / "absent", tmp_path / "membership") > 10**6
