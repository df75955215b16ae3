#include "ffi/cpu_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <iterator>
#include <map>
#include <mutex>
#include <vector>

#include "ffi/cache.h"
#include "ffi/headers.h"
#include "ffi/sha256.h"
#include "ffi/system.h"

namespace mpk {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr char kOptions[] =
    "-std=c++17 -O2 -march=native -ffp-contract=off -fno-math-errno -fno-strict-aliasing -shared -fPIC";
constexpr size_t kLongestLog = 6000;

Words Split(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool IsProgram(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

bool CanRun(const std::string& name) {
  if (name.find('/') != std::string::npos) return IsProgram(name);
  std::istringstream folders(Environment("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (IsProgram(fs::path(folder) / name)) return true;
  }
  return false;
}

Words FindCompiler() {
  // CXX may be a path with spaces, or a command with arguments such as `ccache g++`.
  const std::string chosen = Environment("CXX");
  if (const Words words = Split(chosen); !words.empty()) {
    if (CanRun(chosen)) return {chosen};
    if (CanRun(words[0])) return words;
    Fail("the CPU back end needs a C++ compiler, but CXX is '", chosen, "', which is not a program");
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (CanRun(name)) return {name};
  }
  Fail("the CPU back end needs a C++ compiler, and none of c++, g++ and clang++ is on PATH. ",
       "Install one (on Debian or Ubuntu: apt install g++), or set CXX");
}

// Runs the compiler without a shell, and returns what it printed.
std::string Run(Words command) {
  const TemporaryFolder folder;
  const fs::path log = folder / "log";
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) Fail("cannot start the C++ compiler '", command[0], "': ", std::strerror(error));

  // With SIGCHLD ignored there is no status to collect, and a failure shows as a missing output file.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  std::string output = ReadFile(log);
  if (WIFSIGNALED(status)) Fail("the C++ compiler '", command[0], "' was ended by signal ", WTERMSIG(status));
  if (status != 0) Fail("the C++ compiler '", command[0], "' failed:\n", output.substr(0, kLongestLog));
  return output;
}

// The predefined macros name both the compiler's version and each CPU feature that -march=native enables.
std::string Identity(const Words& command) {
  static std::mutex mutex;
  static std::map<Words, std::string> known;
  const std::lock_guard lock(mutex);
  std::string& identity = known[command];
  if (identity.empty()) {
    identity = Run(command + Words{"-E", "-dM", "-x", "c++", "/dev/null"});
    for (const std::string& word : command) identity += word + '\n';
  }
  return identity;
}

std::string Compile(const Words& command, std::string_view source) {
  const TemporaryFolder folder;
  for (const Header& header : Headers()) WriteFile(folder / "csrc" / header.name, header.text);
  WriteFile(folder / "step.cc", source);
  Run(command + Words{"-I", folder / "csrc", folder / "step.cc", "-o", folder / "step.so"});
  return ReadFile(folder / "step.so");
}

}  // namespace

CpuEntry LoadCpuKernel(std::string_view source) {
  const Words command = FindCompiler() + Split(kOptions);
  const std::string key = DigestOf({"cpu", Identity(command), HeadersDigest(), source});
  const std::string library = CompileOnce(key, [&] { return Compile(command, source); });

  // A private copy of the checked bytes: nothing can change it between the check and the load.
  const TemporaryFolder folder;
  const fs::path path = folder / (key + ".so");
  WriteFile(path, library);
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    Fail("cannot load the compiled step: ", dlerror(), ". If that folder is mounted noexec, set TMPDIR");
  }
  void* entry = dlsym(handle, "mpk_work");
  if (!entry) Fail("the compiled step does not export mpk_work");
  return reinterpret_cast<CpuEntry>(entry);
}

std::string CpuCompilerVersion() {
  const std::string output = Run(FindCompiler() + Words{"--version"});
  return output.substr(0, output.find('\n'));
}

}  // namespace mpk
