# shellcheck shell=sh
# In a sandbox. Takes the repository's path in the caller's workspace, a commit, a branch or "", the commits whose
# parents are left out, and the object format. Reads a pack, and prints where the checkout is.
need_git "The sandbox's image"
read_no_configuration

# An editable install in a virtual environment knows the source by its path.
case $1/ in
  "$PWD"/* | "$HOME"/?*) folder=$1 ;;
  *) folder=$PWD/repo ;;
esac
mkdir -p "$folder"
cd "$folder" || exit
find . -mindepth 1 -maxdepth 1 -exec rm -rf {} + 2> /dev/null || true
git init --quiet --template= --object-format="$5"
convert_nothing_if_raw .git
[ -z "$4" ] || echo "$4" | tr ' ' '\n' | grep . > .git/shallow
git -c core.fsync=none index-pack --stdin > /dev/null
if [ -n "$3" ]; then git symbolic-ref HEAD "refs/heads/$3"; fi
git update-ref ${DETACHED:+--no-deref} HEAD "$2"
git -c checkout.workers=0 read-tree --reset -u HEAD
printf '[user]\nname = local-agent\nemail = agent@localhost\n' >> .git/config

# What collect.sh compares with, so that it need not look into .git.
own=$HOME/.toolyard-task
rm -rf "$own"
mkdir -p "$own/objects"
if [ -n "$3" ]; then
  cp -R .git/objects/pack "$own/objects/"
  cp -p .git/index "$own/index"
fi
printf %s "$folder"
