; What an exported library asks of macOS.

@once = internal global [2 x i64] [ i64 u0x30B1BCBA, i64 0 ]  ; PTHREAD_ONCE_INIT

declare i32 @dladdr(ptr, ptr)
declare ptr @dlopen(ptr, i32)
declare i64 @sysconf(i32)

define internal i64 @usable_cores() {
  %cores = call i64 @sysconf(i32 58)  ; _SC_NPROCESSORS_ONLN
  ret i64 %cores
}

; A dlclose would pull the code from under the workers, and Apple's linker has no option against that.
define internal void @stay_loaded() {
  %image = alloca [4 x ptr]  ; Dl_info, which begins with the path
  store ptr null, ptr %image
  call i32 @dladdr(ptr @once, ptr %image)
  %path = load ptr, ptr %image
  call ptr @dlopen(ptr %path, i32 u0x91)  ; RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE
  ret void
}
