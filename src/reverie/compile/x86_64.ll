; Adam's moments decay into denormal numbers, which are slow. So compiled code flushes them to zero.
define internal i64 @get_mode() #0 {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %mode = load i32, ptr %slot
  %wide = zext i32 %mode to i64
  ret i64 %wide
}

define internal void @set_mode(i64 %mode, i1 %flushes) #0 {
  %slot = alloca i32
  %narrow = trunc i64 %mode to i32
  %flags = select i1 %flushes, i32 u0x8040, i32 0
  %chosen = or i32 %narrow, %flags
  store i32 %chosen, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}

define internal void @relax() #0 {
  call void @llvm.x86.sse2.pause()
  ret void
}

declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse2.pause()
