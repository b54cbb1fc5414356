#include "packages/stamp.h"

#include <elf.h>
#include <torch/headeronly/version.h>

#include <cstdio>
#include <cstring>
#include <fstream>

#include "device/devices.h"

namespace anynpu::packages {
namespace {

// FORMAT in compiler/packages/source.py is the one that is written.
constexpr int kNewestFormat = 1;

class LibraryFile {
 public:
  explicit LibraryFile(const std::string& path)
      : path_(path), file_(path, std::ios::binary | std::ios::ate), size_(file_.tellg()) {
    TORCH_CHECK(file_, "The model's library ", path, " cannot be opened: ", std::strerror(errno));
  }

  std::string bytes(uint64_t offset, uint64_t count) {
    bool inside = offset <= size_ && count <= size_ - offset;
    std::string read(inside ? count : 0, '\0');
    TORCH_CHECK(inside && file_.seekg(offset).read(read.data(), count), "The model's library ",
                path_, " is truncated or damaged");
    return read;
  }

  template <class Header>
  Header header(uint64_t offset) {
    Header read;
    std::memcpy(&read, bytes(offset, sizeof(read)).data(), sizeof(read));
    return read;
  }

 private:
  const std::string path_;
  std::ifstream file_;
  const uint64_t size_;
};

std::string field(const std::string& stamp, const std::string& key) {
  size_t start = ("\n" + stamp).find("\n" + key + "=");
  TORCH_CHECK(start != std::string::npos, "This npu package is damaged: its stamp has no ", key);
  start += key.size() + 1;
  return stamp.substr(start, stamp.find('\n', start) - start);
}

}  // namespace

// The table of sections follows all that dlopen maps, and dlopen crashes on a file that lacks some.
std::optional<std::string> read_stamp(const std::string& path) {
  LibraryFile file(path);
  TORCH_CHECK(file.bytes(0, SELFMAG) == ELFMAG, path,
              " is not a shared library. To load a .pt2 file, use aoti_load_package or ",
              "AOTIModelPackageLoader.");
  auto elf = file.header<Elf64_Ehdr>(0);
  auto section = [&](size_t index) {
    return file.header<Elf64_Shdr>(elf.e_shoff + index * sizeof(Elf64_Shdr));
  };
  auto contents = [&](const Elf64_Shdr& each) { return file.bytes(each.sh_offset, each.sh_size); };
  std::string names = contents(section(elf.e_shstrndx));
  for (size_t index = 0; index < elf.e_shnum; ++index) {
    Elf64_Shdr each = section(index);
    if (each.sh_name < names.size() && !std::strcmp(&names[each.sh_name], ".anynpu")) {
      return contents(each).c_str();
    }
  }
  return std::nullopt;
}

void check_stamp(const std::string& stamp) {
  std::string format = field(stamp, "format");
  TORCH_CHECK(std::atoi(format.c_str()) >= 1 && std::atoi(format.c_str()) <= kNewestFormat,
              "This npu package has format ", format, ", but this anynpu reads formats up to ",
              kNewestFormat, ". Upgrade anynpu, or compile the package again.");

  std::string wanted = field(stamp, "engine");
  std::string active = c10::DeviceTypeName(engine().type, /*lower_case=*/true);
  TORCH_CHECK(wanted == active, "This npu package was compiled for the ", wanted,
              " engine, but this process runs on ", active, ". Set ANYNPU_ENGINE=", wanted,
              ", or compile the package again.");

  // PyTorch's C interface only grows, so a package runs on its own release and later ones. But
  // those after 2.11 would misread the dtypes that it passes to operators.
  std::string torch = field(stamp, "torch");
  std::pair release(0, 0);
  std::sscanf(torch.c_str(), "%d.%d", &release.first, &release.second);
  std::pair own(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR);
  TORCH_CHECK(release == own || (release > std::pair(2, 11) && release < own),
              "This npu package was compiled with PyTorch ", torch, ", but this process has ",
              TORCH_VERSION, ". Install that PyTorch, or compile the package again.");
}

}  // namespace anynpu::packages
