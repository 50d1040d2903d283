"""The environments that launchers give to the processes that they start."""


def srun_task(rank, tasks, **others):
    variables = {
        "JOB_ID": 7,
        "STEP_ID": 0,
        "STEP_NUM_TASKS": tasks,
        "STEP_TASKS_PER_NODE": tasks,
        "STEP_NODELIST": "localhost",
        "NODEID": 0,
        "PROCID": rank,
        "LOCALID": rank,
        **others,
    }
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def pod_variables(number, pods, master, port, each="auto"):
    """As in pkg/controller.v1/pytorch/envvar.go of Kubeflow's Training Operator."""
    variables = {
        "MASTER_ADDR": master,
        "MASTER_PORT": port,
        "RANK": number,
        "WORLD_SIZE": pods * (1 if each == "auto" else each),
        "PET_MASTER_ADDR": master,
        "PET_MASTER_PORT": port,
        "PET_NODE_RANK": number,
        "PET_NNODES": pods,
        "PET_NPROC_PER_NODE": each,
    }
    return {name: str(value) for name, value in variables.items()}
