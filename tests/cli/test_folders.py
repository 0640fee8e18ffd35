"""Which folder a job gets when a sweep is run again with another command."""

from launcher.config.hydra.compose import compose_config
from launcher.config.hydra.layers import Composer
from launcher.storage.rundir import Result, RunDirectory
from launcher.storage.sweepdir import Manifest
from launcher.sweep.folders import Folders, settings
from launcher.tracking.ranking import rank_jobs


def sweep(root, fixed, *jobs, status="completed"):
    composer = Composer()
    folders = Folders(root, "eval_loss", settings(compose_config(composer, fixed)))
    names = []
    for values in jobs:
        entry = folders.assign(
            values, compose_config(composer, [*fixed, *(f"{k}={v}" for k, v in values.items())])
        )
        run = RunDirectory(root / entry.name)
        run.path.mkdir(exist_ok=True)
        run.write_result(Result(status))
        names.append(run.path.name)
    folders.manifest.write(root)
    return names


def test_a_job_is_found_again_though_the_parts_of_a_mix_have_gained_keys(tmp_path):
    mix = ["data=files", "data.mix=[{path:a.txt},{path:b.txt}]"]
    assert sweep(tmp_path, mix, {"seed": 1}) == ["seed-1"]
    manifest = Manifest.read(tmp_path)
    for part in (*manifest.jobs[0].settings["data.mix"], *manifest.common["data.mix"]):
        del part["name"], part["token_dtype"]
    manifest.write(tmp_path)
    assert sweep(tmp_path, mix, {"seed": 1}) == ["seed-1"]


def test_a_job_is_found_again_on_other_hardware_and_among_more_keys(tmp_path):
    assert sweep(tmp_path, ["seed=1"], {"optim.lr": 0.1}) == ["lr-0.1"]
    assert sweep(tmp_path, ["seed=1", "mesh=ddp", "train.micro_batch=1"], {"optim.lr": 0.1}) == ["lr-0.1"]
    more = sweep(tmp_path, [], {"optim.lr": 0.1, "seed": 2}, {"optim.lr": 0.1, "seed": 1})
    assert more == ["lr-0.1_seed-2", "lr-0.1"]


def test_another_config_never_passes_for_a_finished_job(tmp_path):
    sweep(tmp_path, [], {"optim.lr": 0.1})
    assert sweep(tmp_path, ["train.steps=9"], {"optim.lr": 0.1}) == ["lr-0.1_steps-9"]
    assert [job.values["train.steps"] for job in rank_jobs(tmp_path).jobs] == [200, 9]


def test_a_mended_command_takes_over_the_folders_of_jobs_that_saved_nothing(tmp_path):
    sweep(tmp_path, ["model.heads=5"], {"optim.lr": 0.1}, status="failed")
    assert sweep(tmp_path, [], {"optim.lr": 0.1}) == ["lr-0.1"]
    assert rank_jobs(tmp_path).keys == ["optim.lr"]


def test_a_key_that_an_older_release_lacked_counts_as_its_default(tmp_path):
    sweep(tmp_path, [], {"optim.lr": 0.1})
    manifest = Manifest.read(tmp_path)
    for stored in (manifest.common, manifest.jobs[0].settings):
        del stored["objective.name"], stored["objective.args"], stored["callbacks"]
    manifest.write(tmp_path)
    assert sweep(tmp_path, [], {"optim.lr": 0.1}, {"optim.lr": 0.2}) == ["lr-0.1", "lr-0.2"]
    assert sweep(tmp_path, ["objective.z_loss=0.5"], {"optim.lr": 0.1}) == ["lr-0.1_z_loss-0.5"]


def test_a_job_with_fewer_args_is_another_job(tmp_path):
    custom = ["objective=custom", "objective.target=my.focal", "objective.args.alpha=1"]
    first = sweep(tmp_path, [*custom, "objective.args.gamma=2"], {"seed": 1})
    assert (
        len({*first, *sweep(tmp_path, custom, {"seed": 1}), *sweep(tmp_path, custom[:2], {"seed": 1})}) == 3
    )


def test_names_are_plain_and_distinct(tmp_path):
    texts = ["../up", "a b", "a;b", "A_b", "x" * 300, "x" * 301, "a b"]
    names = sweep(tmp_path, [], *({"logger.project": text} for text in texts))
    assert names[:4] == ["project-up", "project-a_b", "project-a_b_2", "project-A_b_3"]
    assert len(set(names)) == len(texts) - 1
