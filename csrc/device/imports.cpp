#include "device/imports.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <string>

namespace commtrace {
namespace {

bool bindsFunction([[maybe_unused]] const ElfW(Rela) & relocation) {
#if defined(__x86_64__)
  const auto type = ELF64_R_TYPE(relocation.r_info);
  return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
  const auto type = ELF64_R_TYPE(relocation.r_info);
  return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT;
#else
  return false;
#endif
}

const void* objectAt(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 ? info.dli_fbase : nullptr;
}

uintptr_t pageOf(uintptr_t address) { return address - address % getpagesize(); }

}  // namespace

void* addressIn(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) {
    return nullptr;
  }
  // In the loader's order, by which a preloaded library comes first.
  void* global = dlsym(RTLD_DEFAULT, name);
  return global ? global : dlsym(handle, name);
}

Imports::Imports(const char* library) : library_(library) {
  const auto visit = [](dl_phdr_info* object, size_t, void* self) {
    auto& imports = *static_cast<Imports*>(self);
    const bool found = std::string_view(object->dlpi_name).ends_with(std::string("/") + imports.library_);
    if (found) {
      imports.read(*object);
    }
    return static_cast<int>(found);
  };
  dl_iterate_phdr(visit, this);
}

void Imports::read(const dl_phdr_info& object) {
  std::unordered_map<int64_t, uintptr_t> entries;
  for (const ElfW(Phdr) & segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    const uintptr_t address = object.dlpi_addr + segment.p_vaddr;
    if (segment.p_type == PT_GNU_RELRO) {
      readOnlyBegin_ = pageOf(address);
      readOnlyEnd_ = pageOf(address + segment.p_memsz);
    } else if (segment.p_type == PT_DYNAMIC) {
      for (const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(address); entry->d_tag != DT_NULL;
           ++entry) {
        entries[entry->d_tag] = entry->d_un.d_val;
      }
    }
  }
  // Some loaders leave these relative to the library.
  const auto table = [&](int64_t tag) {
    return entries[tag] + (entries[tag] < object.dlpi_addr ? object.dlpi_addr : 0);
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(table(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(table(DT_STRTAB));
  for (const auto& [start, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    const auto* first = reinterpret_cast<const ElfW(Rela)*>(table(start));
    for (const auto& relocation : std::span(first, entries[size] / sizeof(*first))) {
      const ElfW(Sym) & symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (bindsFunction(relocation) && symbol.st_shndx == SHN_UNDEF) {
        slots_.emplace(names + symbol.st_name,
                       reinterpret_cast<void**>(object.dlpi_addr + relocation.r_offset));
      }
    }
  }
}

void* Imports::targetOf(const char* name) const {
  const auto found = slots_.find(name);
  if (found == slots_.end()) {
    return nullptr;
  }
  // Until its first call, a slot points back into the library, at code that would bind it over the hook.
  void** slot = found->second;
  return objectAt(*slot) == objectAt(slot) ? addressIn(library_, name) : *slot;
}

bool Imports::overwrite(const char* name, void* replacement) const {
  for (auto [entry, end] = slots_.equal_range(name); entry != end; ++entry) {
    const uintptr_t page = pageOf(reinterpret_cast<uintptr_t>(entry->second));
    const auto protect = [&](int access) {
      return page < readOnlyBegin_ || page >= readOnlyEnd_ ||
             mprotect(reinterpret_cast<void*>(page), getpagesize(), access) == 0;
    };
    if (!protect(PROT_READ | PROT_WRITE)) {
      return false;
    }
    __atomic_store_n(entry->second, replacement, __ATOMIC_RELEASE);
    protect(PROT_READ);
  }
  return true;
}

}  // namespace commtrace
