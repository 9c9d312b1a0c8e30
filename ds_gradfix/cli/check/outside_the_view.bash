# In a trial this is BASH_ENV, which bash reads before any script. srun and sbatch start scripts outside the view, with
# our variables, and their first lines often clear an output folder. _ds_gradfix_boot/trial.py does the same for Python.
if [ ! -d /.ds_gradfix ]; then
  echo 'ds_gradfix: this process is outside the view of the `ds-gradfix check` that started it. It ends here.' >&2
  exit 1
fi
if [ -f "${DS_GRADFIX_USERS_BASH_ENV-}" ]; then . "$DS_GRADFIX_USERS_BASH_ENV"; fi
