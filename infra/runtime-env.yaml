# For `ray job submit --runtime-env`, on a cluster that runs the image of infra/Dockerfile.
# Do not put credentials here: anyone who can list jobs can read their runtime environments.
env_vars:
  # Retry timeout of a failing storage request, in seconds.
  TNF_STORAGE_PATIENCE: "300"
  PYTHONUNBUFFERED: "1"
