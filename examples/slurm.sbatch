#!/usr/bin/env bash
# Trains on Ray across a Slurm job's nodes. It takes the arguments of `qfleet train`:
#   sbatch examples/slurm.sbatch --env my_simulator:make --steps 1e7 --run-dir runs/mine
# See docs/slurm.md. Edit these lines, or give them to sbatch.
#SBATCH --nodes=2
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=1G
#SBATCH --time=04:00:00

#SBATCH --job-name=qfleet --ntasks-per-node=1 --requeue --no-kill --open-mode=append
#SBATCH --signal=B:USR1@120

# For a GPU, make the lines above ask for one node, and take one # off these. The first gives the
# learner its GPU, and the last gives the actors further nodes, which need none.
##SBATCH --gpus=1
##SBATCH hetjob
##SBATCH --nodes=2 --cpus-per-task=8 --mem-per-cpu=1G --ntasks-per-node=1 --no-kill

# Unless you submit from qfleet's Python environment, activate it here:
# source .venv/bin/activate

set -eu
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_health_check_failure_threshold=15  # With 5, a 30 s partition costs the node.
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
# Other users can read a command line, but not the environment.
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex())")
export RAY_AUTH_TOKEN

free_port() { python -c "import socket; print(socket.create_server(('', 0)).getsockname()[1])"; }

# Slurm sends SIGTERM to all of a job's processes at once, and the learner needs the head to save.
without_sigterm() {
  python -c "import signal, subprocess, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
subprocess.run(sys.argv[1:], start_new_session=True)" "$@"
}

# It has ports and a private folder of its own, so that it can share a node with another job.
# The first argument is the command that runs Ray.
ray_node() {
  local run=$1 folder status=0
  shift
  folder=$(mktemp -d /tmp/qfleet-XXXXXX)  # Ray opens its own to all, and needs a short path.
  # A node dies if its agent takes 15 s to start, and a shared disk is slow the first time.
  python -c "import ray.dashboard.agent, ray.dashboard.http_server_agent"
  trap : TERM
  $run ray --logging-level critical start --block --temp-dir "$folder/ray" \
    --object-store-memory 800000000 \
    --num-cpus "$SLURM_CPUS_ON_NODE" --num-gpus "${SLURM_GPUS_ON_NODE:-0}" \
    --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0 "$@" >/dev/null ||
    status=$?
  rm -rf "$folder"
  return $status
}
export -f ray_node

# Waits for so many nodes, and prints their CPUs less one, which is for the learner.
count_actors() {
  python - "$1" <<'END'
import sys, time, ray

ray.init(logging_level="ERROR", log_to_driver=False)
deadline = time.monotonic() + 120  # After that, the run begins with those that have come.
while len(ray.nodes()) < int(sys.argv[1]) and time.monotonic() < deadline:
    time.sleep(1)
print(max(1, round(ray.cluster_resources()["CPU"]) - 1))
END
}

port=$(free_port)
export RAY_ADDRESS=$HOSTNAME:$port
ray_node without_sigterm --head --port "$port" --ray-client-server-port "$(free_port)" \
  --include-dashboard false --no-monitor &
head=$!
until (: <>"/dev/tcp/$HOSTNAME/$port") 2>/dev/null; do kill -0 $head && sleep 1 || exit 1; done
if [[ ${SLURM_HET_SIZE-} ]]; then
  others=$SLURM_JOB_NUM_NODES_HET_GROUP_1 where=(--het-group 1)
else
  others=$((SLURM_JOB_NUM_NODES - 1)) where=(--exclude "$SLURMD_NODENAME")
fi
if ((others)); then
  srun "${where[@]}" --nodes $others --ntasks $others --whole --cpu-bind none --export ALL \
    --no-kill --kill-on-bad-exit=0 --wait 0 bash -c "ray_node env --address $RAY_ADDRESS" &
fi
actors=$(count_actors $((others + 1)))

qfleet train --resume --launch ray --actors "$actors" "$@" \
  --address "$RAY_ADDRESS" ${SLURM_ARRAY_TASK_ID:+--seeds "$SLURM_ARRAY_TASK_ID"} &
train=$! status=0 is_out_of_time=
trap 'is_out_of_time=yes; kill -TERM $train 2>/dev/null || true' USR1
trap : TERM  # Slurm sends it to every process, and the run is then taking its checkpoint.
while kill -0 $train 2>/dev/null; do wait $train || true; done  # A signal ends `wait` early.
wait $train || status=$?

# The plain number of an array's last job would name the whole array.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if [[ $is_out_of_time && $status == 130 ]]; then
  scontrol requeue "$job"
fi
# Left to Slurm, each node would be killed before it had removed its folder.
# The head's Ray is a grandchild of $head, and leads a session.
pkill -KILL --session "$(pgrep --parent "$(pgrep --parent $head)")" || true
wait $head || true
if ((others && status != 130)); then  # After a signal, the other nodes have had it too.
  scancel --signal TERM "$job" || true
  wait
fi
exit $status
