# Releases the node images that the channel or a cloud lacks. On a schedule, it also prunes, and proposes updates.
# Written by `nodekiln init --ci gitlab`. Its runner, schedule and variables:
# https://github.com/nodekiln/nodekiln/blob/main/docs/guides/gitlab.md

.node-images:
  stage: deploy
  inherit: {default: false} # so no other job's cache or script comes near the secrets
  image: $NODEKILN_CONTAINER
  tags: [$NODEKILN_RUNS_ON]
  variables:
    NODEKILN_CONTAINER: <% .Container %>
    NODEKILN_RUNS_ON: nodekiln
    GIT_DEPTH: "0"
  dependencies: []
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH && $CI_PIPELINE_SOURCE == "schedule"

.node-images-places:
  extends: .node-images
  resource_group: node-images
  before_script:
    # A secret that is no file's name would get into a command line, and from there into the log.
    - |
      lacks() { echo "Set the variable $1, for the environment node-images."; exit 1; }
      [[ $NODEKILN_CHANNEL$NODEKILN_CLOUDS ]] || lacks "NODEKILN_CHANNEL or NODEKILN_CLOUDS"
      [[ -f $COSIGN_KEY || $COSIGN_KEY =~ ^[a-z]+:// ]] || lacks "COSIGN_KEY, of the type File or to a key in a KMS"
      [[ -f $CLOUDS_YAML || ! $NODEKILN_CLOUDS ]] || lacks "CLOUDS_YAML, of the type File"
      [[ -f $PRUNE_KUBECONFIG || ! $PRUNE_KUBECONFIG ]] || lacks "PRUNE_KUBECONFIG, of the type File"
      [[ ! -f $CLOUDS_YAML ]] || export OS_CLIENT_CONFIG_FILE=$CLOUDS_YAML
      read -ra clouds <<<"${NODEKILN_CLOUDS//[[:space:]]/ }"
      places=(${NODEKILN_CHANNEL:+"--channel=$NODEKILN_CHANNEL"} "${clouds[@]/#/--cloud=}")

node-images:
  extends: .node-images-places
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  environment: node-images # GitLab then refuses to run it after a later commit's
  timeout: 12h
  script:
    - |
      read -ra flags <<<"${NODEKILN_RELEASE_FLAGS//[[:space:]]/ }"
      nodekiln release --catalog <% .ShellCatalog %> --keep-revoked --key "$COSIGN_KEY" "${places[@]}" "${flags[@]}"
  artifacts:
    when: on_failure
    paths: [out/*/logs, out/*/smoke.*, out/*/scan.json]
    expire_in: 30 days

# It does nothing for a catalog with no retention.
node-images-prune:
  extends: .node-images-places
  needs: [node-images]
  when: always # one image that keeps failing must not stop it
  environment: {name: node-images, action: access}
  timeout: 1h
  script:
    # Only the management cluster knows a template with no machines. Without it, nothing is confirmed for a cloud.
    - |
      read -ra flags <<<"${NODEKILN_PRUNE_FLAGS//[[:space:]]/ }"
      if ((${#clouds[@]} == 0)); then
        flags+=(--yes)
      elif [[ $PRUNE_KUBECONFIG ]]; then
        flags+=(--yes --kubeconfig "$PRUNE_KUBECONFIG")
      fi
      nodekiln prune --catalog <% .ShellCatalog %> --if-asked ${NODEKILN_CHANNEL:+"--key=$COSIGN_KEY"} "${places[@]}" "${flags[@]}"

# Keeps one merge request open with new patches of Kubernetes and its components, and the OS's security fixes.
node-images-update:
  extends: .node-images
  resource_group: node-images-update
  environment: {name: node-images-update, action: access}
  timeout: 1h
  script:
    - |
      [[ $NODEKILN_PUSH_TOKEN ]] || { echo "Set the variable NODEKILN_PUSH_TOKEN, for the environment node-images-update."; exit 1; }
      read -ra flags <<<"${NODEKILN_UPDATE_FLAGS//[[:space:]]/ }"
      failed=0
      report=$(nodekiln update --catalog <% .ShellCatalog %> --refresh-os --components "${flags[@]}") || failed=$?
      echo "$report"
      if git diff --quiet; then exit "$failed"; fi
    # The token reaches git through the environment. The user in the URL keeps the job's own token from taking its place.
    - |
      branch=nodekiln/update author=nodekiln@$CI_SERVER_HOST remote=${CI_PROJECT_URL/:\/\//://nodekiln@}.git
      # shellcheck disable=SC2016 # git's shell expands it
      with_token() { git -c credential.helper= -c 'credential.helper=!f() { echo "password=$NODEKILN_PUSH_TOKEN"; }; f' "$@"; }
      proposed=$(with_token ls-remote "$remote" "refs/heads/$branch" | cut -f1)
      if [[ $proposed ]]; then
        with_token fetch --quiet "$remote" "refs/heads/$branch"
        if git diff --quiet "$proposed"; then echo "The branch $branch proposes this already."; exit "$failed"; fi
        others=$(git log --format='%ce %h %s' "HEAD..$proposed" | awk -v own="$author" '$1 != own')
        [[ ! $others ]] || { printf 'Merge or delete the branch %s, which has the commits of others:\n%s\n' "$branch" "$others"; exit 1; }
      fi
      printf 'Update the node images\n\n%s\n' "    ${report//$'\n'/$'\n'    }" |
        GIT_AUTHOR_NAME=nodekiln GIT_AUTHOR_EMAIL=$author GIT_COMMITTER_NAME=nodekiln GIT_COMMITTER_EMAIL=$author git commit --quiet --all --file -
      with_token push --force-with-lease="$branch:$proposed" -o merge_request.create -o "merge_request.target=$CI_DEFAULT_BRANCH" \
        -o merge_request.remove_source_branch "$remote" "HEAD:refs/heads/$branch"
      exit "$failed"
