; What every program shares: the interpreter of its instructions, the helper threads' loop, and the
; routines that draw from PyTorch's generator. The processor's own file adds @get_mode, @set_mode and @relax.

; An instruction is five words: its opcode, three operands and its cost. program.py writes them.
;   0 call      routine, table, jobs       1 share   as call, with the jobs open to helper threads
;   2 branch    flag, target if it is 0    3 return to Python
; A cursor is three words: the next instruction, the cost after which to return, and the board or 0.
; The result is 0 at a return, -1 once that cost is spent, or a kernel's fault.
define i32 @interpret(ptr %code, ptr %cursor) #0 {
entry:
  %mode = call i64 @get_mode()
  call void @set_mode(i64 %mode, i1 true)
  %start = load i64, ptr %cursor
  %budget.at = getelementptr i64, ptr %cursor, i64 1
  %budget = load i64, ptr %budget.at
  %board.at = getelementptr i64, ptr %cursor, i64 2
  %board = load ptr, ptr %board.at
  br label %fetch
fetch:
  %at = phi i64 [%start, %entry], [%target, %advance]
  %left = phi i64 [%budget, %entry], [%left.next, %advance]
  %instruction = getelementptr [5 x i64], ptr %code, i64 %at
  %words = load [5 x i64], ptr %instruction
  %opcode = extractvalue [5 x i64] %words, 0
  %a = extractvalue [5 x i64] %words, 1
  %b = extractvalue [5 x i64] %words, 2
  %jobs = extractvalue [5 x i64] %words, 3
  %cost = extractvalue [5 x i64] %words, 4
  %pointer = inttoptr i64 %a to ptr
  %table = inttoptr i64 %b to ptr
  %next = add i64 %at, 1
  switch i64 %opcode, label %leave [i64 0, label %call  i64 1, label %may_share  i64 2, label %branch]
may_share:
  %alone = icmp eq ptr %board, null
  br i1 %alone, label %call, label %share
share:
  call void @share(ptr %board, ptr %pointer, ptr %table, i64 %jobs)
  br label %advance
call:
  %fault = call i32 %pointer(ptr %table, i64 0, i64 %jobs)
  %sound = icmp eq i32 %fault, 0
  br i1 %sound, label %advance, label %leave
branch:
  %flag = load i8, ptr %pointer
  %holds = icmp ne i8 %flag, 0
  %chosen = select i1 %holds, i64 %next, i64 %b
  br label %advance
advance:
  %target = phi i64 [%next, %share], [%next, %call], [%chosen, %branch]
  %left.next = sub i64 %left, %cost
  %goes_on = icmp sgt i64 %left.next, 0
  br i1 %goes_on, label %fetch, label %leave
leave:
  %resume = phi i64 [%next, %fetch], [%next, %call], [%target, %advance]
  %result = phi i32 [0, %fetch], [%fault, %call], [-1, %advance]
  store i64 %resume, ptr %cursor
  call void @set_mode(i64 %mode, i1 false)
  ret i32 %result
}

; A board is five words: the jobs that nobody has taken, those not yet finished, the routine, its table, and
; whether the helpers are to rest. The first holds the lowest open job in its upper half, and their end below.
; Whoever posts them takes jobs from the bottom, so a helper that sleeps or has no core delays nothing.
; Helpers take from the top, so that from one kernel to the next each core stays with the same data.
define internal void @share(ptr %board, ptr %routine, ptr %table, i64 %jobs) #0 {
entry:
  %unfinished.at = getelementptr i64, ptr %board, i64 1
  %routine.at = getelementptr i64, ptr %board, i64 2
  %table.at = getelementptr i64, ptr %board, i64 3
  store ptr %routine, ptr %routine.at
  store ptr %table, ptr %table.at
  store atomic i64 %jobs, ptr %unfinished.at monotonic, align 8
  store atomic i64 %jobs, ptr %board release, align 8
  br label %work
work:
  call i1 @take_job(ptr %board, i1 true)
  %unfinished = load atomic i64, ptr %unfinished.at acquire, align 8
  %done = icmp eq i64 %unfinished, 0
  br i1 %done, label %leave, label %work
leave:
  ret void
}

define internal i1 @take_job(ptr %board, i1 %from_below) #0 {
entry:
  %open = load atomic i64, ptr %board monotonic, align 8
  %lowest = lshr i64 %open, 32
  %end = and i64 %open, 4294967295
  %any = icmp ult i64 %lowest, %end
  br i1 %any, label %claim, label %rest
claim:
  %highest = sub i64 %end, 1
  %job = select i1 %from_below, i64 %lowest, i64 %highest
  %after = add i64 %job, 1
  %change = select i1 %from_below, i64 4294967296, i64 -1
  %left = add i64 %open, %change
  %swap = cmpxchg ptr %board, i64 %open, i64 %left acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %run, label %rest
run:
  %unfinished.at = getelementptr i64, ptr %board, i64 1
  %routine.at = getelementptr i64, ptr %board, i64 2
  %table.at = getelementptr i64, ptr %board, i64 3
  %routine = load ptr, ptr %routine.at
  %table = load ptr, ptr %table.at
  call i32 %routine(ptr %table, i64 %job, i64 %after)
  atomicrmw sub ptr %unfinished.at, i64 1 release
  ret i1 true
rest:
  call void @relax()
  ret i1 false
}

; A helper returns, to sleep, once it has looked %patience times in a row and found no job, or is told to.
define void @help(ptr %board, i64 %patience) #0 {
entry:
  %mode = call i64 @get_mode()
  call void @set_mode(i64 %mode, i1 true)
  br label %look
look:
  %idle = phi i64 [0, %entry], [%idle.next, %look]
  %worked = call i1 @take_job(ptr %board, i1 false)
  %longer = add i64 %idle, 1
  %idle.next = select i1 %worked, i64 0, i64 %longer
  %is_patient = icmp slt i64 %idle.next, %patience
  %resting.at = getelementptr i64, ptr %board, i64 4
  %resting = load atomic i64, ptr %resting.at monotonic, align 8
  %is_wanted = icmp eq i64 %resting, 0
  %waits = and i1 %is_patient, %is_wanted
  br i1 %waits, label %look, label %leave
leave:
  call void @set_mode(i64 %mode, i1 false)
  ret void
}

; The Mersenne Twister (Matsumoto and Nishimura 1998), on the bytes of torch.Generator.get_state().
%Generator = type {i64, i32, i32, i64, [624 x i64], double, double, double, i32}
; Its fields: seed, left, seeded, next, state, unused, a spare normal, unused, whether there is a spare.

define internal void @twist(ptr %state) #0 {
entry:
  br label %step
step:
  %i = phi i64 [0, %entry], [%j, %step]
  %j = add i64 %i, 1
  %is_last = icmp eq i64 %j, 624
  %following = select i1 %is_last, i64 0, i64 %j
  %wraps = icmp uge i64 %i, 227
  %distance = select i1 %wraps, i64 -227, i64 397
  %here = getelementptr i64, ptr %state, i64 %i
  %following.at = getelementptr i64, ptr %state, i64 %following
  %far.at = getelementptr i64, ptr %here, i64 %distance
  %u = load i64, ptr %here
  %v = load i64, ptr %following.at
  %far = load i64, ptr %far.at
  %high = and i64 %u, 2147483648
  %low = and i64 %v, 2147483647
  %mixed = or i64 %high, %low
  %half = lshr i64 %mixed, 1
  %odd = and i64 %v, 1
  %matrix = mul i64 %odd, 2567483615
  %twisted = xor i64 %half, %matrix
  %new = xor i64 %far, %twisted
  store i64 %new, ptr %here
  br i1 %is_last, label %leave, label %step
leave:
  ret void
}

define internal i32 @word(ptr %generator) #0 {
entry:
  %left.at = getelementptr %Generator, ptr %generator, i64 0, i32 1
  %next.at = getelementptr %Generator, ptr %generator, i64 0, i32 3
  %state = getelementptr %Generator, ptr %generator, i64 0, i32 4
  %left.before = load i32, ptr %left.at
  %next.before = load i64, ptr %next.at
  %fewer = sub i32 %left.before, 1
  %spent = icmp eq i32 %fewer, 0
  br i1 %spent, label %refill, label %temper
refill:
  call void @twist(ptr %state)
  br label %temper
temper:
  %left = phi i32 [%fewer, %entry], [624, %refill]
  %next = phi i64 [%next.before, %entry], [0, %refill]
  %after = add i64 %next, 1
  store i32 %left, ptr %left.at
  store i64 %after, ptr %next.at
  %raw.at = getelementptr i64, ptr %state, i64 %next
  %raw = load i64, ptr %raw.at
  %y0 = trunc i64 %raw to i32
  %s1 = lshr i32 %y0, 11
  %y1 = xor i32 %y0, %s1
  %s2 = shl i32 %y1, 7
  %m2 = and i32 %s2, u0x9D2C5680
  %y2 = xor i32 %y1, %m2
  %s3 = shl i32 %y2, 15
  %m3 = and i32 %s3, u0xEFC60000
  %y3 = xor i32 %y2, %m3
  %s4 = lshr i32 %y3, 18
  %y4 = xor i32 %y3, %s4
  ret i32 %y4
}

; From 0 up to 1, with 53 bits of two words.
define internal double @unit(ptr %generator) #0 {
  %first = call i32 @word(ptr %generator)
  %second = call i32 @word(ptr %generator)
  %kept = and i32 %first, 2097151
  %high = zext i32 %kept to i64
  %low = zext i32 %second to i64
  %raised = shl i64 %high, 32
  %bits = or i64 %raised, %low
  %whole = sitofp i64 %bits to double
  %value = fmul double %whole, 0x3CA0000000000000
  ret double %value
}

; The table of each routine below has the output, and where the generator's address is kept.
define i32 @words(ptr %table, i64 %first, i64 %count) #0 {
entry:
  %out = load ptr, ptr %table
  %generator = call ptr @generator_of(ptr %table)
  br label %step
step:
  %i = phi i64 [0, %entry], [%j, %step]
  %word = call i32 @word(ptr %generator)
  %at = getelementptr i32, ptr %out, i64 %i
  store i32 %word, ptr %at
  %j = add i64 %i, 1
  %more = icmp ult i64 %j, %count
  br i1 %more, label %step, label %leave
leave:
  ret i32 0
}

; Box and Muller's method gives two at a time. The second waits in the generator.
define i32 @normals(ptr %table, i64 %first, i64 %count) #0 {
entry:
  %out = load ptr, ptr %table
  %generator = call ptr @generator_of(ptr %table)
  %spare.at = getelementptr %Generator, ptr %generator, i64 0, i32 6
  %has_spare.at = getelementptr %Generator, ptr %generator, i64 0, i32 8
  br label %step
step:
  %i = phi i64 [0, %entry], [%j, %keep]
  %spare = load double, ptr %spare.at
  %has_spare = load i32, ptr %has_spare.at
  %draws = icmp eq i32 %has_spare, 0
  br i1 %draws, label %draw, label %keep
draw:
  %turn = call double @unit(ptr %generator)
  %level = call double @unit(ptr %generator)
  %negated = fneg double %level
  %logarithm = call double @log1p(double %negated)
  %square = fmul double %logarithm, -2.0
  %radius = call double @llvm.sqrt.f64(double %square)
  %angle = fmul double %turn, 0x401921FB54442D18
  %sine = call double @sin(double %angle)
  %cosine = call double @cos(double %angle)
  %second = fmul double %radius, %sine
  %fresh = fmul double %radius, %cosine
  br label %keep
keep:
  %value = phi double [%spare, %step], [%fresh, %draw]
  %waiting = phi double [0.0, %step], [%second, %draw]
  %now_has = zext i1 %draws to i32
  store double %waiting, ptr %spare.at
  store i32 %now_has, ptr %has_spare.at
  %at = getelementptr double, ptr %out, i64 %i
  store double %value, ptr %at
  %j = add i64 %i, 1
  %more = icmp ult i64 %j, %count
  br i1 %more, label %step, label %leave
leave:
  ret i32 0
}

; Fisher and Yates's shuffle.
define i32 @permutation(ptr %table, i64 %first, i64 %count) #0 {
entry:
  %out = load ptr, ptr %table
  %generator = call ptr @generator_of(ptr %table)
  br label %number
number:
  %k = phi i64 [0, %entry], [%l, %number]
  %k.at = getelementptr i64, ptr %out, i64 %k
  store i64 %k, ptr %k.at
  %l = add i64 %k, 1
  %unnumbered = icmp ult i64 %l, %count
  br i1 %unnumbered, label %number, label %test
test:
  %i = phi i64 [0, %number], [%j, %swap]
  %j = add i64 %i, 1
  %more = icmp ult i64 %j, %count
  br i1 %more, label %swap, label %leave
swap:
  %word = call i32 @word(ptr %generator)
  %wide = zext i32 %word to i64
  %choices = sub i64 %count, %i
  %ahead = urem i64 %wide, %choices
  %here = getelementptr i64, ptr %out, i64 %i
  %there = getelementptr i64, ptr %here, i64 %ahead
  %mine = load i64, ptr %here
  %theirs = load i64, ptr %there
  store i64 %theirs, ptr %here
  store i64 %mine, ptr %there
  br label %test
leave:
  ret i32 0
}

define internal ptr @generator_of(ptr %table) #0 {
  %entry = getelementptr ptr, ptr %table, i64 1
  %holder = load ptr, ptr %entry
  %generator = load ptr, ptr %holder
  ret ptr %generator
}

declare double @log1p(double)
declare double @sin(double)
declare double @cos(double)
declare double @llvm.sqrt.f64(double)
