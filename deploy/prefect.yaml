# For teams that run Prefect work pools, in place of `tilewright serve`. See README.md.
name: tilewright

# The flows come with the installed package. Without a pull step, `prefect deploy` would add one for this folder.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /

definitions:
  pool: &pool
    name: tilewright
    job_variables:
      env:
        DO_NOT_TRACK: "1"
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"

deployments:
  - name: example
    entrypoint: tilewright.flows.nightly.nightly
    tags: [tilewright]
    parameters:
      suite: /var/lib/tilewright/suite.toml
    schedules:  # here the suite's own cron and timezone do not count
      - cron: "30 2 * * *"
        timezone: Europe/Berlin
    work_pool: *pool

  - name: example
    entrypoint: tilewright.flows.tune.tune
    tags: [tilewright]
    parameters:
      suite: /var/lib/tilewright/suite.toml
    work_pool: *pool
