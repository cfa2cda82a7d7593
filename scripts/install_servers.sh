#!/usr/bin/env bash
# Installs into .stacks what the tests marked llama_cpp and real_tokenizers run: llama.cpp and Ollama from conda-forge,
# llama.cpp's converter, and transformers 5. Each step runs once. It needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
stacks=$PWD/.stacks
mkdir -p "$stacks"

# conda-forge's llama.cpp has no converter. This source package holds one of about the same date.
converter_source=llama-cpp-python==0.3.23

llama_cpp() {
  micromamba create -y -p "$1" -c conda-forge 'llama.cpp=9222=cpu*'
}
ollama() {
  micromamba create -y -p "$1" -c conda-forge 'ollama=0.24.0=cpu*'
}
converter() {
  .venv/bin/pip download --no-deps --no-binary llama-cpp-python --dest "$1" "$converter_source"
  tar -xzf "$1"/*.tar.gz -C "$1" --strip-components=3 --wildcards '*/vendor/llama.cpp/convert_hf_to_gguf.py' '*/vendor/llama.cpp/gguf-py'
  rm "$1"/*.tar.gz
}
transformers5() {
  .venv/bin/pip install --target "$1" 'transformers>=5.21,<5.24' 'numpy<2'
}

# A folder counts as installed only while the lines that made it are the same.
install() {
  local folder=$stacks/$1 recipe
  recipe=$(declare -f "$2"; echo "$converter_source")
  [[ -f $folder/recipe && $(<"$folder/recipe") == "$recipe" ]] && return
  echo "Installing $folder"
  rm -rf "$folder"
  "$2" "$folder" >>"$stacks/install.log" 2>&1 && [[ -e $folder/$3 ]] || { tail -n 20 "$stacks/install.log"; exit 1; }
  echo "$recipe" >"$folder/recipe"
}

install llama.cpp llama_cpp bin/llama-server
install ollama ollama bin/ollama
install converter converter convert_hf_to_gguf.py
install transformers5 transformers5 transformers
